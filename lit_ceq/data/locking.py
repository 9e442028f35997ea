"""Taking turns among jobs that prepare the same data."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lit_ceq.errors import UserError
from lit_ceq.progress import say


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Be the only process that writes ``path``. A killed holder releases the lock."""
    lock = FileLock(path.with_name(f".{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        say(f"Waiting for another process that is preparing {path}")
        lock.acquire()
    except OSError as error:
        raise UserError(f"Could not write to {path.parent}: {error}") from error
    try:
        yield
    finally:
        lock.release()
