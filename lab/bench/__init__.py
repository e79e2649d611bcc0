"""Benchmarks: what the gateway costs and how fast the replica is, each beside its peers."""
