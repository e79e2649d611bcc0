"""Recorded traffic: reading the public traces' layouts, and drawing stand-ins for them."""
