"""Requests, sequences, and which of them run on which pages."""
