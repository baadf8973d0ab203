"""Reads the `dataset`, `arrays` and `idx` sources."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from ..support.errors import InputError, suggestion


class Rows(NamedTuple):
    """Inputs and their targets, with one row for each example."""

    x: np.ndarray
    y: np.ndarray


class SourceData(NamedTuple):
    """A source's rows, those that it holds out by itself, and whether they are pictures."""

    rows: Rows
    test: Rows | None = None
    images: bool = False
    validation: Rows | None = None


_BUNDLED = ("breast_cancer", "diabetes", "digits", "iris", "linnerud", "wine")
_DOWNLOADED = ("california_housing", "cifar10", "cifar100", "fashion_mnist", "mnist")

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_dataset(name: str) -> SourceData:
    name = name.replace("-", "_")
    if name in _BUNDLED:
        from sklearn import datasets

        rows = Rows(*getattr(datasets, f"load_{name}")(return_X_y=True))
        return SourceData(rows, images=name == "digits")
    if name not in _DOWNLOADED:
        raise InputError(f"unknown dataset '{name}'. {suggestion(name, _BUNDLED + _DOWNLOADED)}")
    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise InputError(
            f"could not download '{name}' ({error}). Use `idx` or `arrays` for local files."
        ) from error
    return SourceData(Rows(*train), Rows(*test), images=train[0].ndim > 2)


def read_arrays(path: str) -> SourceData:
    return from_named(read_npz(path), path)


def read_npz(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return _by_lower_case_name(archive, path)
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(
            f"{path} is damaged, or too large for this machine's memory ({error}). Data larger "
            "than memory can come from a `python` source that returns a stream."
        ) from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz file of numbers and labels ({error}). "
            "Write it with numpy.savez(path, x=x, y=y)."
        ) from None


def _by_lower_case_name(arrays: Mapping[str, Any], place: str) -> dict[str, np.ndarray]:
    found = {str(name).lower(): np.asarray(arrays[name]) for name in arrays}
    if len(found) < len(arrays):
        raise InputError(f"{place} has names that differ only in case: {', '.join(arrays)}.")
    return found


def from_returned(value: Any) -> SourceData:
    """Reads what a user's function gave: `(x, y)`, two of those, or arrays named as in an .npz."""
    if isinstance(value, tuple | list) and len(value) == 2:
        nested = all(isinstance(part, tuple) and len(part) == 2 for part in value)
        arrays = (*value[0], *value[1]) if nested else value
        value = dict(zip(("x", "y", "x_test", "y_test"), arrays, strict=False))
    if not isinstance(value, dict):
        raise InputError(f"the function must return (x, y), not {type(value).__name__}.")
    return from_named(_by_lower_case_name(value, "its result"), "its result")


def from_named(arrays: dict[str, np.ndarray], place: str) -> SourceData:
    """Sorts named arrays into splits, and refuses any that would be left unused."""
    unused = dict(arrays)

    def take(suffix: str) -> Rows:
        if not {f"x{suffix}", f"y{suffix}"} <= arrays.keys():
            raise InputError(
                f"{place} must hold `x{suffix}` and `y{suffix}`, but holds: {', '.join(arrays)}."
            )
        return Rows(unused.pop(f"x{suffix}"), unused.pop(f"y{suffix}"))

    rows = take("_train" if "x_train" in arrays else "")
    validation = take("_val") if {"x_val", "y_val"} & arrays.keys() else None
    test = take("_test") if {"x_test", "y_test"} & arrays.keys() else None
    if unused:
        raise InputError(
            f"{place} holds {', '.join(unused)}, which training would not use. Keep only `x` and "
            "`y` (or `x_train` and `y_train`), `x_val` and `y_val`, and `x_test` and `y_test`."
        )
    return SourceData(rows, test, rows.x.ndim > 2 and rows.x.dtype == np.uint8, validation)


def read_idx(folder: str) -> SourceData:
    if not Path(folder).is_dir():
        raise InputError(
            f"{folder} is not a folder. Give the one with train-images-idx3-ubyte and its "
            "companions, or use `dataset: mnist` or `dataset: fashion_mnist` to download them."
        )
    files = sorted(path for path in Path(folder).iterdir() if path.is_file())

    def matching(pattern: str) -> list[Path]:
        whole = re.compile(rf"(\w.*)?({pattern}).*idx\d-\w+(\.gz)?", re.IGNORECASE)
        # A file that lies beside its own archive counts once.
        found = {p.name.lower().removesuffix(".gz"): p for p in files if whole.fullmatch(p.name)}
        return list(found.values())

    def one(split: str, content: str) -> np.ndarray:
        found = matching(f"({split}).{content}")
        if len(found) != 1:
            raise InputError(
                f"{folder} must hold one {split.split('|')[0]}-{content}-idx*-ubyte[.gz], "
                f"but holds {', '.join(p.name for p in found) or 'none'}."
            )
        return read_idx_file(found[0])

    def pair(split: str) -> Rows:
        return Rows(one(split, "images"), one(split, "labels"))

    return SourceData(pair("train"), pair("t10k|test") if matching("t10k|test") else None, True)


def read_idx_file(path: Path) -> np.ndarray:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            zero, code, rank = struct.unpack(">HBB", file.read(4))
            if zero or code not in _IDX_TYPES:
                raise ValueError("it does not start as one")
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            values = np.frombuffer(file.read(), _IDX_TYPES[code])
        if values.size != math.prod(shape):
            raise ValueError(f"it announces {math.prod(shape):,} values and has {values.size:,}")
    except MemoryError:
        raise InputError(f"{path} is too large for this machine's memory.") from None
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file: {error}. Fetch it again.") from None
    return values.reshape(shape).astype(values.dtype.newbyteorder("="), copy=False)


READERS = {"dataset": read_dataset, "arrays": read_arrays, "idx": read_idx}
