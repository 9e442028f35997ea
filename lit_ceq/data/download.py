"""Downloads that resume, and that appear under their name only when whole."""

import hashlib
import os
from collections.abc import Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from lit_ceq.data.locking import exclusive
from lit_ceq.errors import UserError
from lit_ceq.progress import Progress

TIMEOUT_SECONDS = 30
MEBIBYTE = 2**20


def download(urls: Sequence[str], target: Path, md5: str | None = None) -> None:
    """Fetch ``target`` from the first of ``urls`` that delivers it, unless it is there already.

    The mirrors must serve the same bytes, because one continues where another broke off.
    """
    if target.exists():
        _verify_existing(target, md5)
        return
    partial = target.with_name(f".{target.name}.download")
    failures = []
    with exclusive(target):
        if target.exists():
            return
        for url in urls:
            try:
                _fetch(url, partial, f"Downloading {target.name} (MiB)")
            except (OSError, HTTPException) as error:
                failures.append(f"{url}: {error}")
                continue
            if _matches(partial, md5):
                partial.replace(target)
                return
            partial.unlink()
            failures.append(f"{url}: the checksum is wrong")
    raise UserError(
        f"Could not download {target.name}:\n  " + "\n  ".join(failures) + "\n"
        f"Run the command again to continue, or put a copy of the file at {target}."
    )


def _verify_existing(target: Path, md5: str | None) -> None:
    if not _matches(target, md5):
        raise UserError(f"{target} does not have the MD5 checksum {md5}. Delete or replace it.")


def _matches(path: Path, md5: str | None) -> bool:
    if md5 is None:
        return True
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
    return digest.hexdigest() == md5


def _fetch(url: str, partial: Path, title: str) -> None:
    """Append the rest of ``url`` to ``partial``."""
    start = partial.stat().st_size if partial.exists() else 0
    request = Request(url, headers={"Range": f"bytes={start}-"} if start else {})
    try:
        response = urlopen(request, timeout=TIMEOUT_SECONDS)
    except HTTPError as error:
        if not start or error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise
        partial.unlink()
        return _fetch(url, partial, title)
    if response.status != HTTPStatus.PARTIAL_CONTENT:
        start = 0
    size = start + int(response.headers.get("Content-Length", 0))
    with (
        response,
        partial.open("ab" if start else "wb") as file,
        Progress(title, size // MEBIBYTE, start // MEBIBYTE) as progress,
    ):
        while block := response.read(MEBIBYTE):
            file.write(block)
            progress.advance()
        file.flush()
        os.fsync(file.fileno())
        if file.tell() < size:
            raise ConnectionError(f"the connection closed after {file.tell()} of {size} bytes")
