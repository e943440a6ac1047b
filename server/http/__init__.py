"""The HTTP server: its life, its middleware and its routes."""
