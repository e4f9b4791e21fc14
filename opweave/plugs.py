"""What a lower layer needs from a higher one, which the package itself plugs in."""

from collections.abc import Callable
from types import ModuleType

# Gives `restore`, `reassemble`, `retarget` and `export`, for a saved file that needs new code.
compiler: Callable[[], ModuleType]
