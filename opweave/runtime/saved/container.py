"""The bytes of a saved executable: a header, a JSON manifest, and arrays that can be mapped."""

import json
import math
import os
import stat
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
import xxhash

from opweave.dtypes import DType
from opweave.errors import ArgumentError, LoadError
from opweave.runtime.atomic import PathLike, replacing
from opweave.runtime.gpu.resident import Resident
from opweave.runtime.memory.array import ALIGNMENT, row_major
from opweave.runtime.memory.read_only import map_file, read_file
from opweave.runtime.memory.weights import Data

MAGIC, VERSION = b"\x89OPWEAVE", 1
MOST_MANIFEST_BYTES = 2**26

# Magic, version, the file's length, and a checksum of all that follows.
HEADER = struct.Struct("<8sQQ16s")
_MANIFEST = HEADER.size + 8  # It comes after its own length.


def _padded(count: int) -> int:
    """Never just `count`, because kernels may read the first element of even an empty array."""
    return (count // ALIGNMENT + 1) * ALIGNMENT


def write(path: PathLike, manifest: dict[str, Any], arrays: Sequence[Data | Resident]) -> None:
    table, end = [], 0
    for array in arrays:
        dtype = DType.from_numpy(array.dtype)
        table.append({"dtype": str(dtype), "shape": array.shape, "offset": end})
        end += _padded(array.nbytes)
    text = json.dumps(manifest | {"arrays": table}).encode()
    if len(text) > MOST_MANIFEST_BYTES:
        raise ArgumentError(
            f"the names in {path} would take more than {MOST_MANIFEST_BYTES:,} bytes"
        )
    start = _padded(_MANIFEST + len(text))

    def pieces() -> Iterator[Any]:
        yield len(text).to_bytes(8, "little") + text.ljust(start - _MANIFEST, b"\0")
        for array in arrays:  # One at a time, as each may be a copy from a GPU.
            yield row_major(array).reshape(-1).view(np.uint8).data
            yield bytes(_padded(array.nbytes) - array.nbytes)

    checksum = xxhash.xxh3_128()
    for piece in pieces():
        checksum.update(piece)
    with replacing(path) as file:
        file.write(HEADER.pack(MAGIC, VERSION, start + end, checksum.digest()))
        file.writelines(pieces())


def read(file: BinaryIO, mmap: bool = False) -> tuple[Any, list[Data]]:
    """The manifest, and the arrays as read-only views of one copy of the file, or of a mapping."""
    path, status = file.name, os.fstat(file.fileno())
    is_regular = stat.S_ISREG(status.st_mode)
    if mmap and not is_regular:
        raise LoadError(f"{path} is not a regular file, so it cannot be mapped")
    head = file.read(ALIGNMENT)  # So much that the rest is as aligned as the whole.
    length, checksum = _header(path, head)
    if is_regular:  # Before memory is taken for it.
        _check_length(path, status.st_size, length)
    found = xxhash.xxh3_128(head[HEADER.size :])
    if mmap:
        # Read rather than mapped, so that pages which no call needs stay out of the process.
        while chunk := file.read(2**20):
            found.update(chunk)
        rest = map_file(file)[len(head) :]
    else:
        rest = read_file(file, max(length - len(head), 0) + 1)  # A byte more shows a longer pipe.
        found.update(rest.data)
    _check_length(path, len(head) + len(rest), length)
    if found.digest() != checksum:
        raise LoadError(f"{path} is corrupt: its checksum does not match")
    text_bytes = int.from_bytes(head[HEADER.size : _MANIFEST], "little")
    if text_bytes > MOST_MANIFEST_BYTES:
        raise LoadError(f"{path} has a manifest of more than {MOST_MANIFEST_BYTES:,} bytes")
    manifest = json.loads((head[_MANIFEST:] + rest[:text_bytes].tobytes())[:text_bytes].decode())
    data = rest[_padded(_MANIFEST + text_bytes) - len(head) :]
    return manifest, [_view(data, **entry) for entry in manifest["arrays"]]


def _header(path: str, head: bytes) -> tuple[int, bytes]:
    """The length and the checksum that a file's first bytes state."""
    if not head or not MAGIC.startswith(head[: len(MAGIC)]):
        raise LoadError(f"{path} is not a saved opweave executable")
    if len(head) < HEADER.size:
        raise LoadError(f"{path} is truncated: it ends inside its header")
    _, version, length, checksum = HEADER.unpack_from(head)
    if version != VERSION:
        raise LoadError(
            f"{path} has format version {version}, but this release reads version {VERSION}",
            "It is corrupt, or a later release of opweave wrote it.",
        )
    return length, checksum


def _check_length(path: str, size: int, length: int) -> None:
    if size < length:
        raise LoadError(f"{path} is truncated: it has {size:,} bytes, not {length:,}")
    if size > length:
        raise LoadError(f"{path} is corrupt: it has more than its {length:,} bytes")


def _view(data: Data, dtype: str, shape: list[int], offset: int) -> Data:
    if not all(type(n) is int and n >= 0 for n in (offset, *shape)) or offset % ALIGNMENT:
        raise ValueError(f"an array has the shape {shape} and the offset {offset}")
    if offset + _padded(math.prod(shape) * DType(dtype).size_in_bytes) > len(data):
        raise ValueError("an array ends outside the file")
    return np.ndarray(shape, DType(dtype).to_numpy(), data, offset)
