"""Reads the arrays and pictures that `predict` is given."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import InputError
from ..support.words import count_of
from . import sources

_PICTURES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}

Shape = tuple[int, ...]


def read(source: Any, shape: Shape) -> tuple[np.ndarray, list[str] | None, list[str]]:
    """Returns rows of that shape, their file names if they are pictures, and notes on changes."""
    if not isinstance(source, str | Path):
        try:
            x = np.asarray(source)
        except ValueError:
            raise InputError("The rows must all have the same length.") from None
        return _shaped(x, shape, "the array"), None, []
    path = Path(source)
    if not path.exists():
        raise InputError(f"{path}: No such file or directory.")
    if path.is_dir():
        found = (p for p in path.rglob("[!.]*") if p.suffix.lower() in _PICTURES)
        return _pictures(sorted(found), path, shape)
    if path.suffix.lower() in _PICTURES:
        return _pictures([path], path.parent, shape)
    return _shaped(_array(path), shape, str(path)), None, []


def _array(path: Path) -> np.ndarray:
    if re.search(r"idx\d", path.name, re.IGNORECASE):
        return sources.read_idx_file(path)
    if path.suffix.lower() == ".npy":
        try:
            return np.lib.format.open_memmap(path, "r")
        except (OSError, ValueError) as error:
            raise InputError(f"{path} is not an .npy file of numbers ({error}).") from None
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"This run was not trained on a table, so it has no column names to find in {path}. "
            "Give an .npz, .npy or IDX file, or pictures."
        )
    arrays = sources.read_npz(str(path))
    names = sorted(arrays.keys() & {"x", "x_test"} or arrays)
    if len(names) != 1 and "x" not in names:
        raise InputError(f"{path} must hold `x`, but holds: {', '.join(arrays)}.")
    return arrays[names[0]]


def _shaped(x: np.ndarray, shape: Shape, name: str) -> np.ndarray:
    """Axes of length 1 may come and go, and a model of flat rows takes them in any shape."""
    if x.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, but holds {x.dtype}.")
    sizes = [[n for n in s if n != 1] for s in (x.shape[1:], shape)]
    flattens = len(shape) == 1 and math.prod(x.shape[1:]) == shape[0]
    if not (x.ndim and x.size and (sizes[0] == sizes[1] or flattens)):
        wanted = ", ".join(map(str, shape))
        raise InputError(f"{name} has shape {x.shape}, but the model takes (rows, {wanted}).")
    if x.dtype.kind == "f" and not (finite := np.isfinite(x)).all():
        row = np.unravel_index(finite.argmin(), x.shape)[0]
        raise InputError(f"{name} has a NaN or an infinity in row {row}. Fill it in.")
    return x.reshape(-1, *shape)


def _pictures(files: list[Path], folder: Path, shape: Shape) -> tuple[Any, list[str], list[str]]:
    from PIL import Image, ImageOps

    if not files:
        raise InputError(f"{folder} holds no pictures ({', '.join(_PICTURES)}).")
    mode = _MODES.get(1 if len(shape) < 3 else shape[-1] if len(shape) == 3 else 0)
    if mode is None:
        raise InputError(f"The model takes rows of shape {shape}, which are not pictures.")
    x, resized = np.empty((len(files), *shape), np.uint8), []
    for row, file in enumerate(files):
        try:
            with Image.open(file) as opened:
                if opened.mode.startswith(("I", "F")):
                    raise ValueError("it has over 8 bits a pixel, so give it as an array")
                picture = ImageOps.exif_transpose(opened).convert(mode)
        except (OSError, ValueError, Image.DecompressionBombError) as error:
            raise InputError(f"Can't read {file} as a picture: {error}.") from None
        if len(shape) > 1 and picture.size != (size := (shape[1], shape[0])):
            picture = picture.resize(size)
            resized.append(file)
        x[row] = _shaped(np.asarray(picture)[None], shape, str(file))[0]
    notes = []
    if resized:
        notes.append(
            f"Resized {len(resized):,} of {count_of(len(files), 'picture')} to {shape[1]} by "
            f"{shape[0]}. The first is {resized[0]}."
        )
    return x, [file.relative_to(folder).as_posix() for file in files], notes
