"""Errors that are the user's to fix. Each has a message of one line that names the cause and never quotes a prompt."""


class UserError(ValueError):
    """A wrong model, file or setting."""


class RequestError(UserError):
    """A request that cannot be served, and the field to blame."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code
