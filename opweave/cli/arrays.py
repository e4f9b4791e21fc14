"""The `.npy` and `.npz` files of `opweave run`."""

import io
import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from opweave.errors import ArgumentError
from opweave.runtime.atomic import replacing

_DAMAGED = (
    ValueError,
    TypeError,
    EOFError,
    MemoryError,  # A header can promise any size.
    OverflowError,
    RuntimeError,  # An encrypted member, or an unknown compression.
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


class Given(NamedTuple):
    """What one word after `--input` gives."""

    path: str
    whole: Mapping[str | int, Any]  # All of the file. The arrays of a `.npy` have only numbers.
    arrays: Mapping[str | int, Any]


def read(words: Sequence[str]) -> list[Given]:
    """Each word is `FILE` or `FILE:NAME`. A file is read once and to its end, as a pipe must be."""
    files: dict[str, dict[str | int, Any]] = {}
    given = []
    for word in words:
        ends = [len(word), *(colon.start() for colon in re.finditer(":", word))]
        end = next((end for end in ends if os.path.exists(word[:end])), len(word))
        path, name = word[:end], word[end + 1 :]
        whole = files[path] = files[path] if path in files else _arrays_in(path)
        if name and name not in whole:
            names = ", ".join(key for key in whole if isinstance(key, str))
            raise ArgumentError(f"{path} has no array {name!r}", names and f"It has {names}.")
        given.append(Given(path, whole, {0: whole[name]} if name else whole))
    return given


def _arrays_in(path: str) -> dict[str | int, Any]:
    stream = io.BytesIO(data := Path(path).read_bytes())
    arrays: dict[str | int, Any] = {}
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(stream) as archive:
                for member in archive.namelist():
                    if member.endswith(".npy") and not member.startswith("__MACOSX/"):
                        arrays[member.removesuffix(".npy")] = _array(archive.open(member))
        else:
            while stream.tell() < len(data):  # `cat a.npy b.npy` gives two.
                arrays[len(arrays)] = _array(stream)
    except _DAMAGED as error:
        raise ArgumentError(f"cannot read {path} as a .npy or .npz file: {error}") from None
    if not arrays:
        raise ArgumentError(f"{path} has no array")
    return arrays


def _array(file: Any) -> Any:
    array = np.lib.format.read_array(file)
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array  # As np.save has it.


def stored(array: Any) -> Any:
    """As it is written. NumPy would not know what it had, in a file of bf16."""
    return array.astype("f4") if array.dtype == ml_dtypes.bfloat16 else array


def restored(array: Any, dtype: Any) -> Any:
    """Undoes `stored` for an input of `dtype`. It rounds nothing."""
    if dtype != ml_dtypes.bfloat16 or array.dtype.name != "float32":
        return array
    narrow = array.astype(dtype)
    return narrow if np.array_equal(stored(narrow), array, equal_nan=True) else array


def write(path: str, arrays: Mapping[str, Any]) -> None:
    # `np.savez` takes names as keywords, so some would be taken for its own parameters.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, stored(array))
