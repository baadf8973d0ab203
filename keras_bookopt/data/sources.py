"""Reads the `dataset`, `arrays` and `idx` sources."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from ..support.errors import InputError, suggestion


class Rows(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Contents(NamedTuple):
    """A source's rows, any test rows that it sets apart, and whether they are pictures."""

    rows: Rows
    test: Rows | None = None
    images: bool = False


_BUNDLED = ("breast_cancer", "diabetes", "digits", "iris", "linnerud", "wine")
_DOWNLOADED = ("california_housing", "cifar10", "cifar100", "fashion_mnist", "mnist")

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def read_dataset(name: str) -> Contents:
    name = name.replace("-", "_")
    if name in _BUNDLED:
        from sklearn import datasets

        rows = Rows(*getattr(datasets, f"load_{name}")(return_X_y=True))
        return Contents(rows, images=name == "digits")
    if name not in _DOWNLOADED:
        raise InputError(f"unknown dataset '{name}'. {suggestion(name, _BUNDLED + _DOWNLOADED)}")
    try:
        train, test = getattr(keras.datasets, name).load_data()
    except Exception as error:  # Keras reports a failed download as a bare Exception.
        raise InputError(
            f"could not download '{name}' ({error}). Use `idx` or `arrays` for local files."
        ) from error
    return Contents(Rows(*train), Rows(*test), images=train[0].ndim > 2)


def read_arrays(path: str) -> Contents:
    return from_named(read_npz(path), path)


def read_npz(path: str) -> dict[str, np.ndarray]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {name.lower(): archive[name] for name in archive}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} is not an .npz file of numbers and labels ({error}). "
            "Write it with numpy.savez(path, x=x, y=y)."
        ) from None


def from_returned(value: Any) -> Contents:
    """What a user's function gave: `(x, y)`, a pair of those, or arrays named as in an .npz."""
    if isinstance(value, tuple | list) and len(value) == 2:
        nested = all(isinstance(part, tuple) and len(part) == 2 for part in value)
        arrays = (*value[0], *value[1]) if nested else value
        value = dict(zip(("x", "y", "x_test", "y_test"), arrays, strict=False))
    if not isinstance(value, dict):
        raise InputError(f"the function must return (x, y), not {type(value).__name__}.")
    return from_named({name: np.asarray(array) for name, array in value.items()}, "its result")


def from_named(arrays: dict[str, Any], path: str) -> Contents:
    def pair(suffix: str) -> Rows:
        found = [arrays.get(name + suffix) for name in "xy"]
        if not all(isinstance(array, np.ndarray) for array in found):
            raise InputError(
                f"{path} must hold `x{suffix}` and `y{suffix}`, but holds: {', '.join(arrays)}."
            )
        return Rows(*found)  # type: ignore[arg-type]

    rows = pair("_train" if "x_train" in arrays else "")
    test = pair("_test") if {"x_test", "y_test"} & arrays.keys() else None
    return Contents(rows, test, images=rows.x.ndim > 2 and rows.x.dtype == np.uint8)


def read_idx(folder: str) -> Contents:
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

    return Contents(pair("train"), pair("t10k|test") if matching("t10k|test") else None, True)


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
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"{path} is not a whole IDX file: {error}. Fetch it again.") from None
    return values.reshape(shape).astype(values.dtype.newbyteorder("="), copy=False)


READERS = {"dataset": read_dataset, "arrays": read_arrays, "idx": read_idx}
