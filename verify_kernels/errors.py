class UnsupportedError(ValueError):
    """This machine cannot run what was asked for. The message is one line that says why."""
