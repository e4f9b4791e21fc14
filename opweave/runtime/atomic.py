"""Writes a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")


@contextlib.contextmanager
def replacing(path: PathLike, durable: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error.

    Whoever has the old file open or mapped keeps its contents. If `durable`, the new contents are
    on the disk before they get the name.
    """
    # A device or a pipe has no contents, and whoever passed a descriptor reads that very file.
    is_descriptor = os.path.abspath(path).startswith(_DESCRIPTORS)
    if is_descriptor or (os.path.exists(path) and not os.path.isfile(path)):
        with open(path, "wb") as file:
            yield file
        return
    final = Path(os.path.realpath(path))
    draft = final.with_name(f"unfinished-{secrets.token_hex(8)}{final.suffix[:16]}")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(final, draft)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(final)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
