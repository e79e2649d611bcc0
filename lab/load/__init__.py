"""Sending calls, and recording what became of them."""
