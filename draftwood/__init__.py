"""An LLM server built around speculative decoding."""
