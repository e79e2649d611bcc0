"""What gateways share: one small interface, in memory and on Redis."""
