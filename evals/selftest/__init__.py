"""What `draftwood selftest` runs: any back end, on the user's own device, against the reference."""
