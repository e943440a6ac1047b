"""Prometheus metrics, the dashboard and W&B."""
