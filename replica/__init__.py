"""A small LLM engine that behaves like vLLM on the wire. It shares only HTTP with the gateway."""
