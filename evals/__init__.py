"""Benchmarks and quality checks."""
