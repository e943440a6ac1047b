"""Live curves of what speculation is buying, for the built-in page and for W&B."""

from draftwood.server.telemetry.dashboard.monitor import Monitor

__all__ = ["Monitor"]
