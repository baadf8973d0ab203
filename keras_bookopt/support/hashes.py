"""Hashes: quick ones inside compiled code, and a strong one outside."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from keras import ops

Tensor = Any

_PIECE_BYTES = 1 << 20


def word(value: int) -> Tensor:
    """Returns a constant of type uint32."""
    return ops.convert_to_tensor(np.uint32(value))


def fold(h: Tensor) -> Tensor:
    """Mixes the high half of each word into the low half: the first and last stage of `mix`."""
    return h ^ ops.right_shift(h, word(16))


def scramble(h: Tensor) -> Tensor:
    """The middle stage of `mix`."""
    h = h * word(0x85EBCA6B)
    return (h ^ ops.right_shift(h, word(13))) * word(0xC2B2AE35)


def mix(h: Tensor) -> Tensor:
    """The 32-bit finalizer of Austin Appleby's MurmurHash3, a bijection on uint32."""
    return fold(scramble(fold(h)))


def fingerprint(word_vectors: list[Tensor]) -> Tensor:
    """Hashes vectors of uint32 into 32 bits, which any change alters but for a chance of 2^-32."""
    words = ops.concatenate(word_vectors)
    places = ops.cast(ops.arange(ops.shape(words)[0], dtype="int32"), "uint32")
    hashed = mix(words + (places + word(1)) * word(0x9E3779B9))
    return ops.cast(ops.sum(ops.cast(hashed, "int32")), "int32")


def _bytes_of(array: np.ndarray) -> bytes | memoryview:
    if array.dtype == object:  # It holds references to strings, and not the strings.
        return repr(array.tolist()).encode()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def digest(arrays: Iterable[np.ndarray]) -> str:
    """Returns the SHA-256 of each array's dtype, shape and bytes in turn."""
    state = hashlib.sha256()
    for array in arrays:
        state.update(f"{array.dtype.str}{array.shape}".encode())
        # In pieces, since an array that is stored by columns has to be copied.
        for piece in np.array_split(np.atleast_1d(array), 1 + array.nbytes // _PIECE_BYTES):
            state.update(_bytes_of(piece))
    return state.hexdigest()
