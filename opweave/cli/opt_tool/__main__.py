"""The entry point."""

import sys
from collections.abc import Callable, Sequence

from opweave.cli.opt_tool.supervision import supervised


def main(argv: Sequence[str] | None = None) -> int:
    def work(announce: Callable[[str], None]) -> int:
        from opweave.cli.opt_tool import (
            driver,  # After the fork, because importing NumPy starts threads.
        )

        return driver.run(sys.argv[1:] if argv is None else argv, announce)

    return supervised(work)


if __name__ == "__main__":
    sys.exit(main())
