"""The packed cache: images decoded once into a flat uint8 file.

Each source has a private folder, with two files for each image size. ``*.uint8`` holds the
pixels and grows as packing proceeds. ``*.checksums`` is written last, and so marks it complete.
"""

import hashlib
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lit_ceq.data.decoding import EncodedImage, Size, decode_images
from lit_ceq.data.locking import exclusive
from lit_ceq.errors import UserError
from lit_ceq.files import remove_partial_files, replacing
from lit_ceq.progress import Progress, say

FORMAT = 1  # raise it when decoding changes, to retire existing caches
IMAGES_PER_SYNC = 512
CHECKSUM = np.dtype("<u8")


@dataclass(frozen=True)
class Source:
    """Images to pack. ``version`` changes whenever they do.

    ``images`` is called only when there is packing to do, so it may be slow.
    """

    path: Path
    version: str
    count: int
    images: Callable[[], Iterable[EncodedImage]]


class PackedImages:
    """An ``ImageStore`` on disk, which pickles as its path and shape.

    It reads with ``preadv``. A memory map would grow the process by every page it touches, and
    on a network file system would fetch far more than a shuffled batch needs.
    """

    def __init__(self, path: Path, shape: tuple[int, ...]) -> None:
        self.path, self.shape = path, shape
        # An open file stays readable after a newer version replaces it.
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def __reduce__(self) -> tuple[type, tuple[Path, tuple[int, ...]]]:
        return PackedImages, (self.path, self.shape)

    def __getitem__(self, rows: NDArray[np.int64], /) -> NDArray[np.uint8]:
        batch = np.empty((len(rows), *self.shape[1:]), np.uint8)
        for image, row in zip(batch, rows.tolist(), strict=True):
            if os.preadv(self._descriptor, [image], row * image.nbytes) != image.nbytes:
                raise UserError(f"{self.path} ends before image {row}. Run again to repack it.")
        return batch

    def checksums(self) -> NDArray[np.uint64]:
        """Return a hash of each image's pixels."""
        return np.fromfile(_checksums_path(self.path), CHECKSUM)


def pack(source: Source, size: Size, cache_dir: Path) -> PackedImages:
    """Open the cache of ``source``, first packing whatever part of it is missing."""
    if min(size) < 1:
        raise UserError(f"data.size must be at least 1, not {min(size)}.")
    folder = cache_dir.absolute() / f"packed-{_digest([os.getuid(), source.path.resolve()])}"
    version = _digest([FORMAT, source.version])
    path = folder / f"{version}-{size[0]}x{size[1]}.uint8"
    shape = (source.count, *size, 3)
    try:
        if not _is_complete(path, shape):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with exclusive(folder / "images"):
                if not _is_complete(path, shape):
                    _remove_other_versions(folder, version)
                    _write(source, size, path)
        return PackedImages(path, shape)
    except OSError as error:
        raise UserError(
            f"Could not pack {source.path} into {cache_dir}: {error}. "
            "Fix that and run again to continue, or set data.cache_dir to another folder."
        ) from error


def version_of(paths: Iterable[Path], folder: Path) -> str:
    """Summarize the state of some files without reading them, however ``folder`` is spelled."""
    prefix = f"{folder}{os.sep}"

    def state(path: Path) -> tuple[object, ...]:
        name, status = str(path).removeprefix(prefix), path.stat()
        # Copying and unpacking can preserve the modification time, but not the change time.
        return name, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return _digest(map(state, paths))


def _digest(values: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(ascii(value).encode())
    return digest.hexdigest()[:16]


def _checksum(pixels: bytes) -> bytes:
    return hashlib.sha256(pixels).digest()[: CHECKSUM.itemsize]


def _checksums_path(path: Path) -> Path:
    return path.with_suffix(".checksums")


def _is_complete(path: Path, shape: tuple[int, ...]) -> bool:
    return (
        _checksums_path(path).exists() and path.exists() and path.stat().st_size == math.prod(shape)
    )


def _remove_other_versions(folder: Path, version: str) -> None:
    remove_partial_files(folder)
    for path in folder.glob("[!.]*"):
        if not path.name.startswith(version):
            path.unlink()


def _write(source: Source, size: Size, path: Path) -> None:
    images, image_bytes = source.images(), math.prod(size) * 3
    _checksums_path(path).unlink(missing_ok=True)
    path.touch(mode=0o600)
    # Only a write beyond a sync point proves that everything before it reached the disk.
    done = max(path.stat().st_size - 1, 0) // (image_bytes * IMAGES_PER_SYNC) * IMAGES_PER_SYNC
    os.truncate(path, done * image_bytes)
    needed, free = (source.count - done) * image_bytes, shutil.disk_usage(path).free
    if needed > free:
        raise OSError(f"the disk has {free / 1e6:,.0f} MB free, of {needed / 1e6:,.0f} MB needed")

    resuming = f", resuming after {done:,}" if done else ""
    say(f"Packing {source.count:,} images at {size[0]}×{size[1]} into {path.parent}{resuming}")
    with path.open("r+b") as file, Progress("Packing", source.count, done) as progress:
        checksums = bytearray().join(_checksum(file.read(image_bytes)) for _ in range(done))
        for image in decode_images(islice(images, done, None), size):
            pixels = image.tobytes()
            file.write(pixels)
            checksums += _checksum(pixels)
            progress.advance()
            if progress.done % IMAGES_PER_SYNC == 0 or progress.done == source.count:
                file.flush()
                os.fsync(file.fileno())
    with replacing(_checksums_path(path)) as marker:
        marker.write(checksums)
