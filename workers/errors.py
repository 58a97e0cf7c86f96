"""The error for mistakes that a user can fix."""


class UserError(ValueError):
    """Bad input. The message names the file, row or option, and the fix; commands exit 2."""
