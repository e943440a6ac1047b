"""Drafters, their checkpoint formats and the shipped weights."""
