"""Running a region a second time, as reverse mode does instead of keeping what it computed."""

from collections.abc import Sequence

from opweave.dialect.core.cloning import Cloner, expansion_of
from opweave.dialect.core.definition import Composite
from opweave.dialect.core.nodes import Op, Value
from opweave.errors import DerivativeError


def no_rule(op: Op) -> DerivativeError:
    what = (
        f"the host callback {op.name!r}"
        if "callback" in op.definition.name
        else f"ow.{op.definition.name}"
    )
    hint = "Register a rule for it, wrap it in dsl.custom_vjp, or pass it ops.stop_gradient(x)."
    return DerivativeError(f"{what} has no derivative rule", hint, op.source)


class Replay(Cloner):
    """Emits ops over a shared environment. If it is a repeat, it prints nothing."""

    def __init__(self, values: dict[Value, Value], is_repeat: bool) -> None:
        super().__init__()
        self.values, self.is_repeat = values, is_repeat

    def visit(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if (
            not self.is_repeat
            or op.definition.effect != "write"
            or op.definition.name == "buffer_store"
        ):
            return self.copy(op, operands)
        if isinstance(op.definition, Composite):
            return self.inline(expansion_of(op), operands)
        if op.results or any(x.is_buffer for x in operands):
            raise DerivativeError(
                f"the host callback {op.name!r} has effects, so reverse mode cannot run it again",
                "Call it outside the branch, loop or checkpoint.",
                op.source,
            )
        return []
