"""What Dynamo calls in place of one of its graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import GraphModule

from opweave.frontends.pytorch import reports
from opweave.frontends.pytorch.flow import source_of
from opweave.frontends.pytorch.footprint import Footprint
from opweave.frontends.pytorch.frozen import Frozen


class Entry:
    """Runs the compiled graph, unless only eager mode has the right meaning for the arguments."""

    def __init__(
        self,
        module: GraphModule,
        compiled: Callable[..., Any],
        footprint: Footprint,
        frozen: Frozen | None,
        fallback: bool,
    ) -> None:
        self._module, self._compiled, self._footprint = module, compiled, footprint
        self._frozen, self._fallback = frozen, fallback
        self._reported: set[str] = set()

    def __call__(self, *given: Any) -> Any:
        args = self._frozen.arguments(given) if self._frozen else given
        if reason := self._tangent(args) or self._footprint.obstacle(args):
            self._fall_back(reason)
            return self._module(*args)
        return self._compiled(*args)

    def _tangent(self, args: Sequence[Any]) -> str | None:
        """Dynamo neither sees forward-mode tangents nor guards against them."""
        if forward_ad._current_level < 0:
            return None
        calls = {node.name.rstrip("_0123456789") for node in self._module.graph.nodes}
        for name, x in zip(self._footprint.names, args, strict=True):
            if isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None:
                if "_unpack_dual" in calls:
                    raise reports.UnsupportedError(
                        f"{name} has a forward-mode tangent, which torch.compile takes for None",
                        "Call unpack_dual outside the compiled function.",
                    )
                return f"{name} has a forward-mode tangent"
        return "it makes a forward-mode tangent" if "_make_dual" in calls else None

    def _fall_back(self, reason: str) -> None:
        source = next(filter(None, map(source_of, self._module.graph.nodes)), None)
        fallback = reports.Fallback("the whole graph", reason, source)
        if not self._fallback:
            raise fallback.error(reports.FALLBACK_HINT)
        if reason not in self._reported:
            self._reported.add(reason)
            kind = "forward" if self._footprint.has_backward else "inference"
            reports.publish(reports.Partition(kind, (fallback,)))
