"""What the inference APIs look like on the wire. No I/O."""
