"""An LLM engine: one process, continuous batching, an OpenAI-compatible API."""
