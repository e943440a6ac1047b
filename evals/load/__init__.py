"""A load test for any OpenAI-compatible server. Nothing here imports torch."""
