"""The disk cache of compiled code, which processes share.

An entry is one file: a checksum and then the data. It is written under another name and renamed,
so a reader sees all of it or none. The cache only saves time, so a disk that fails it is ignored.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path

import platformdirs
import xxhash

from opweave.errors import ArgumentError
from opweave.runtime import settings
from opweave.runtime.atomic import replacing

MOST_BYTES = 2**29
_SUFFIX = ".opweave"
_OURS = re.compile(r"([0-9a-f]{32}|unfinished-[0-9a-f]{16})\.opweave")  # Not a saved executable.


def folder() -> Path | None:
    """None if the cache is turned off."""
    return settings.folder("OPWEAVE_CACHE_DIR", platformdirs.user_cache_dir("opweave"))


with contextlib.suppress(ArgumentError, OSError):  # A compile reports a bad setting.
    folder()  # This fixes a relative one, before the program can change directory.


@functools.cache
def compiler_version() -> bytes:
    """A digest of our own source, so that editing a pass is a new version too."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return xxhash.xxh3_128_digest(b"".join(path.read_bytes() for path in sources))


def _path(key: str) -> Path | None:
    name = xxhash.xxh3_128_hexdigest(compiler_version() + key.encode(errors="surrogatepass"))
    with contextlib.suppress(OSError):
        return (place := folder()) and place / f"{name}{_SUFFIX}"
    return None


def _checksum(path: Path, data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(path.stem.encode() + data)


def find(key: str) -> bytes | None:
    """What this compiler kept under `key`, in this process or an earlier one."""
    with contextlib.suppress(OSError):
        stored = path.read_bytes() if (path := _path(key)) else b""
        if path and stored[:16] == _checksum(path, stored[16:]):
            with contextlib.suppress(OSError):
                os.utime(path)
            return stored[16:]
    return None


def keep(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        if path := _path(key):
            _write(path, _checksum(path, data) + data)
            if path.name.startswith("00") or len(data) > MOST_BYTES // 1000:  # Listing is slow.
                trim(MOST_BYTES)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for this key, now or earlier."""
    if (data := find(key)) is None:
        keep(key, data := make())
    return data


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with replacing(path, durable=False) as file:
        file.write(data)


def entries() -> list[tuple[os.stat_result, Path]]:
    """The files of the cache, the one that was used last first."""
    found = []
    for path in place.glob(f"*{_SUFFIX}") if (place := folder()) else ():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # Another process has removed it.
                found.append((path.stat(), path))
    return sorted(found, key=lambda entry: -entry[0].st_mtime)


def trim(most_bytes: int) -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    for status, path in entries():
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)
