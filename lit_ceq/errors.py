"""Errors that a user can fix, which the command line shows without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or a bad environment. The message names the cause."""


def nearest(value: object, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    return next(iter(get_close_matches(str(value).lower(), list(choices), 1, cutoff)), None)


def unknown(kind: str, value: object, choices: Iterable[str]) -> UserError:
    """Build the error for a name that is not among ``choices``.

    >>> print(unknown("preset", "mnsit", ["folder", "mnist"]))
    Unknown preset 'mnsit'. Did you mean 'mnist'? Choices: folder, mnist.
    """
    choices = list(choices)
    guess = nearest(value, choices)
    hint = f" Did you mean {guess!r}?" if guess else ""
    return UserError(f"Unknown {kind} {value!r}.{hint} Choices: {', '.join(choices)}.")
