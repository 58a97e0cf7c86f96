"""The error for mistakes that a user can fix."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager


class Option(str):
    """A recipe key in a message. An interface that has its own name for the key shows that."""


class UserError(ValueError):
    """Bad input. The message names the file, row or option, and the fix; commands exit 2.

    The message is its arguments, joined: `UserError(Option("seed"), " cannot be -1.")`.
    """

    def __str__(self) -> str:
        return "".join(map(str, self.args))

    @property
    def option(self) -> str | None:
        """The option that the error concerns, if it names one."""
        return next((str(part) for part in self.args if isinstance(part, Option)), None)


@contextmanager
def options_named(names: Mapping[str, str]) -> Iterator[None]:
    """Errors raised in here call each recipe key by its entry in `names`."""
    try:
        yield
    except UserError as error:
        error.args = tuple(
            Option(names.get(part, part)) if isinstance(part, Option) else part
            for part in error.args
        )
        raise
