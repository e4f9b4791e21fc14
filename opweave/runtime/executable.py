"""A compiled graph, ready to call."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opweave import trees
from opweave.errors import ArgumentError
from opweave.runtime.atomic import PathLike
from opweave.runtime.call import nests
from opweave.runtime.call.arguments import Expected
from opweave.runtime.call.convention import Convention
from opweave.runtime.call.linking import Linked
from opweave.runtime.profile import Event
from opweave.runtime.saved import saving
from opweave.runtime.saved.portable import compiler


class Executable:
    """One compiled signature of a graph.

    It takes the arguments that are not static, by position or by the function's names for them.
    """

    def __init__(
        self,
        linked: Linked,
        convention: Convention,
        forms: Sequence[Any],
        contents: Callable[[], saving.Contents],
        events: list[Event] | None = None,
    ) -> None:
        self._linked, self._convention, self._plan = linked, convention, linked.program.plans[0]
        self._contents, self._forms, results = contents, forms, convention.results
        self._entry = linked.entry(self._plan, forms, convention.scalars, results.is_leaf(), events)
        self._is_plain = results.is_leaf() or (results.type is tuple and results.is_one_level())
        # An axis such as "n + 1" has a condition that only `Expected.conform` checks.
        self._has_conditions = any(not size.isidentifier() for size in self._plan.sizes)
        takes_leaves = convention.arguments.is_one_level() and not self._has_conditions
        self._direct = self._entry.call if takes_leaves and self._is_plain else None
        count = len(convention.keywords.names)  # A call with that many needs no binding.
        self._plain_count = count if convention.keywords.positional == count else None

    @property
    def kernels(self) -> list[str]:
        """The name of each kernel that a call launches, in order. Equal kernels have one name."""
        return [launch.kernel for launch in self._plan.launches()]

    @property
    def inputs(self) -> tuple[Any, ...]:
        """The `dtype` and `shape` of each tensor that it takes, nested as the arguments are."""
        return tuple(self._convention.arguments.unflatten(self._plan.inputs))

    @property
    def device(self) -> str:
        """`"cpu"`, or the GPU that it uses, such as `"vulkan:0"`."""
        return self._linked.gpu.name if self._linked.gpu else "cpu"

    def save(self, path: PathLike, target: str | None = None) -> None:
        """Writes the file that `opweave.runtime.load` reads. On failure, an old file stays whole.

        `target` names a CPU, such as `"x86-64-v3"`, to compile for in place of this one.
        """
        contents = self._contents()
        if target is not None:
            contents = compiler("a target needs new code").retarget(contents, target)
        saving.save(path, contents)

    def export(self, path: PathLike, target: str = "host") -> None:
        """Writes an object file such as `model.o`, which needs no Python, and its `model.h`."""
        compiler("an object file needs new code").export(self._contents(), Path(path), target)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(map(str, layouts)) for layouts in (self._plan.inputs, self._plan.outputs)
        )
        return f"<Executable {self._convention.name}({inputs}) -> ({outputs})>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != self._plain_count:
            args = self._convention.keywords.bind(self._convention.name, args, kwargs)
        if self._direct and (result := self._direct(*args)) is not None:
            return result
        expected, name = self._convention.arguments, self._convention.name
        leaves, found = trees.flatten(args)
        if not nests.alike(found, expected):
            raise ArgumentError(
                f"{name} was compiled for arguments like {expected}, but got {found}"
            )
        return self._run(leaves)

    def _try(self, leaves: Sequence[Any]) -> tuple[Any] | None:
        """The result, if the arguments fit as they are."""
        results = None if self._has_conditions else self._entry.call(*leaves)
        return None if results is None else (self._structured(results),)

    def _run(self, leaves: Sequence[Any]) -> Any:
        if done := self._try(leaves):
            return done[0]
        expected = Expected(self._plan, self._convention, self._linked.gpu)
        return self._structured(self._entry.call(*expected.conform(leaves)))

    def _structured(self, results: Any) -> Any:
        assert results is not None, "the native call path refused arguments that Python accepted"
        return results if self._is_plain else self._convention.results.unflatten(results)
