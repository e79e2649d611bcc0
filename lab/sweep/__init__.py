"""Finding the operating envelope of one OpenAI-compatible engine."""
