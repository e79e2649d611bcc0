"""The listeners: HTTP in and out."""
