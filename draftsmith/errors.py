"""The one kind of error that the command line prints without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the file, row or key, and the remedy."""
