"""The error that the command line shows without a traceback."""


class UserError(ValueError):
    """A fault in the user's input. The message names the value, the expectation and the fix."""
