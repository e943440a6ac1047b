"""Errors that are the user's to fix. Each has a message of one line that names the cause and never quotes a prompt."""


class UserError(ValueError):
    """A wrong model, file or setting."""


class RequestError(UserError):
    """A request that cannot be served, and the field to blame."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class BatchError(RequestError):
    """Some prompts of a list failed. `results` has each one's answer or error. The rest is the first error's."""

    index: int
    results: list[object]


def first_line(error: BaseException) -> str:
    """For a library's error whose later lines are advice or a trace."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def one_line(error: BaseException) -> str:
    """For a library's error whose every line may hold the cause."""
    return " ".join(str(error).split()) or type(error).__name__
