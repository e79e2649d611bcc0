"""Decisions only. Nothing here knows a socket, an event loop or a clock: methods take `now`."""
