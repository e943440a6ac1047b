"""The engine in a process of its own, as the front end holds it."""
