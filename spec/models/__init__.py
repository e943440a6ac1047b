"""Loading a checkpoint, and the layers that every model family is built from."""
