"""The reference pages and the JSON Schema, generated from the code that they describe."""
