"""HTTP and telemetry."""
