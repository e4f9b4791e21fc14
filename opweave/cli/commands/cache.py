"""Show where compiled code is kept and how much there is, or clear it."""

import argparse

from opweave.errors import ArgumentError


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=["info", "dir", "clear"],
        default="info",
        help="show its folder and size (the default), print only its folder, or remove its entries",
    )


def run(options: argparse.Namespace) -> None:
    from opweave.runtime import cache

    if cache.folder() is None:
        raise ArgumentError("there is no cache, because OPWEAVE_CACHE_DIR turns it off")
    if options.action == "dir":
        return print(cache.folder())
    if options.action == "clear":
        cache.trim(-1)
    sizes = [status.st_size for status, _ in cache.entries()]
    print(f"folder   {cache.folder()}\nentries  {len(sizes):,}")
    print(f"size     {sum(sizes) / 2**20:.1f} MiB of {cache.MOST_BYTES // 2**20} MiB")
