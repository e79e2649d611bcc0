"""The policy file: its model, and how it is read."""
