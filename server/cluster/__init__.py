"""Replicas on Ray Serve, behind the one front end. `launch.py` is the way in, and must run before Ray is imported."""
