"""Replicas: calling them, watching their load and health, and reading their streams."""
