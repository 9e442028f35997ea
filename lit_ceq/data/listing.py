"""Which images a path holds, and what its layout says about them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

import pandas as pd

from lit_ceq.data.decoding import FORMATS, SUFFIXES, ImageFile
from lit_ceq.data.manifest import MANIFEST_SUFFIXES, manifest_files, read_manifest
from lit_ceq.errors import UserError
from lit_ceq.progress import say

LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "testing",
}


def list_images(path: Path) -> list[ImageFile]:
    """List one image, every image below a folder, or a manifest's images. None needs a label.

    Each is named as the manifest spells it, or by its path within the folder.
    """
    path = _existing(path)
    if path.is_dir():
        return _folder_files(path)
    if path.suffix.lower() in MANIFEST_SUFFIXES:
        return manifest_files(path)
    return [ImageFile(_printable(path.name), path)]


def find_labelled(path: Path) -> Path:
    """Return the manifest that ``path`` is or holds, or else the folder itself."""
    path = _existing(path)
    if path.is_dir():
        manifests = (
            Path(entry) for entry in _entries(path) if entry.name.lower() == "manifest.csv"
        )
        return next(manifests, path)
    if path.suffix.lower() not in MANIFEST_SUFFIXES:
        raise UserError(
            f"{path} is neither a folder nor a CSV manifest. "
            "Unpack an archive first, and save a spreadsheet as 'CSV UTF-8'."
        )
    return path


def list_labelled(source: Path) -> tuple[list[ImageFile], pd.DataFrame]:
    """List a manifest, class folders, or split folders of class folders.

    The table has a row per file, with "label" and whichever other columns the source gives.
    """
    files, samples = _read_layout(source) if source.is_dir() else read_manifest(source)
    samples = samples.apply(lambda column: column.str.normalize("NFC"))
    if "split" in samples:
        samples["split"] = samples["split"].map(lambda name: SPLIT_NAMES.get(name.lower(), name))
    for column in samples.columns.intersection(["label", "split", "domain"]):
        spellings: dict[str, str] = {}
        for name in samples[column].unique():
            if (first := spellings.setdefault(name.casefold(), name)) != name:
                raise UserError(f"{source} spells a {column} both {first!r} and {name!r}. Use one.")
    return files, samples


def _read_layout(root: Path) -> tuple[list[ImageFile], pd.DataFrame]:
    files = _folder_files(root)
    parents = [file.name.split("/")[:-1] for file in files]
    # A "train" folder with images directly inside is a class, as beside "bus" and "car".
    has_splits = any(len(folders) > 1 and _is_split(folders[0]) for folders in parents)
    columns = ["split", "label"] if has_splits else ["label"]
    labelled, rows, loose = [], [], []
    for file, folders in zip(files, parents, strict=True):
        if any(map(_is_split, folders[len(columns) :])):
            raise UserError(
                f"{file.path} has a split folder below {folders[len(columns) - 1]!r}, which would "
                "be read as a class. Point at the folder that holds the split folders, or list "
                "the images in a manifest.csv with the columns path, label, split and domain."
            )
        if len(folders) < len(columns):
            loose.append(file.name)
        else:
            labelled.append(file)
            rows.append(folders[: len(columns)])
    samples = pd.DataFrame(rows, columns=columns)
    if samples.empty or sum(map(_is_split, samples["label"].unique())) > 1:
        raise UserError(
            f"{root} has no class folders. Arrange it as <class>/<image> or "
            "<split>/<class>/<image>, or add a manifest.csv with the columns path and label."
        )
    if loose:
        say(f"Skipped images outside any class folder: {len(loose):,}, such as {loose[0]}")
    return labelled, samples


def _is_split(folder_name: str) -> bool:
    return folder_name.lower() in SPLIT_NAMES


def _folder_files(root: Path) -> list[ImageFile]:
    files = []
    skipped: Counter[str] = Counter()
    for name, path in _walk(root):
        if path.suffix.lower() not in SUFFIXES:
            skipped[path.suffix.lower() or "no extension"] += 1
        elif path.is_file():
            files.append(ImageFile(name, path))
        else:
            raise UserError(f"{path} is a broken link, or not a regular file.")
    if skipped:
        kinds = ", ".join(f"{count:,} {suffix}" for suffix, count in skipped.most_common(5))
        say(f"Skipped files that are not images: {skipped.total():,} ({_printable(kinds)})")
    if not files:
        raise UserError(f"{root} holds no images. The formats are {', '.join(FORMATS)}.")
    return files


def _walk(
    folder: Path, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Path]]:
    """Yield each visible file's relative name and path, following links that do not loop."""
    if (real := folder.resolve()) in above:
        return
    for entry in _entries(folder):
        name = prefix + _printable(entry.name)
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{name}/", (*above, real))
        else:
            yield name, folder / entry.name


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """Return what is neither hidden nor litter, in the same order on every system."""
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: normalize("NFC", entry.name))
    except OSError as error:
        raise UserError(f"Could not read {folder}: {error.strerror}") from error
    return [e for e in entries if not e.name.startswith(".") and e.name.lower() not in LITTER]


def _existing(path: Path) -> Path:
    path = path.expanduser().absolute()
    if not path.exists():
        raise UserError(f"{path} does not exist.")
    return path


def _printable(name: str) -> str:
    return os.fsencode(name).decode(errors="backslashreplace")
