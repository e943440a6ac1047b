"""Presets and gateway examples."""
