"""Errors that a user can fix, which the command line shows without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or a bad environment. The message names the cause."""


def unknown(kind: str, value: object, choices: Iterable[str]) -> UserError:
    """Build the error for a name that is not among ``choices``.

    >>> print(unknown("preset", "mnsit", ["folder", "mnist"]))
    Unknown preset 'mnsit'. Did you mean 'mnist'? Choices: folder, mnist.
    """
    choices = list(choices)
    nearest = get_close_matches(str(value).lower(), choices, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return UserError(f"Unknown {kind} {value!r}.{hint} Choices: {', '.join(choices)}.")
