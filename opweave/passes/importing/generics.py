"""`linalg.generic`, with any maps and any body. Named ops have been turned into it.

Where each result is stored once, or folds its terms with an associative op, all the loops run at
once. Otherwise those along which a result depends on itself become a real loop.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweave import dims
from opweave.dialect import ops
from opweave.dialect.core.nodes import Value
from opweave.dialect.mlir import ir
from opweave.dialect.text.locations import ops_in
from opweave.dims import Size
from opweave.passes.importing import accesses, reductions
from opweave.passes.importing.lanes import Item, Lanes
from opweave.passes.importing.reader import Reader, is_tensor, rule, with_shape


@dataclass
class _Fold:
    """A result that is its initial value combined with terms, by the steps that lead to it."""

    instruction: str
    steps: list[tuple[Any, Any]]  # Each op, and its operand that is the total so far.

    def terms(self, reader: Reader) -> list[Value]:
        found = []
        for op, total in self.steps:
            first, *rest = (reader.tensor(reader.values[x]) for x in op.operands if x != total)
            found.append(first * rest[0] if rest else -first if "sub" in op.name else first)
        return found


class _Body:
    """Which results are used, and how the body makes each from its own total so far."""

    def __init__(self, op: Any) -> None:
        block = op.regions[0].blocks[0]
        *self.ops, last = (inner.operation for inner in block.operations)
        self.yielded = list(last.operands)
        self.totals = list(block.arguments)[len(block.arguments) - len(self.yielded) :]
        self.live = [i for i, result in enumerate(op.results) if any(True for _ in result.uses)]
        while True:
            self._find_users()
            needed = [i for i, total in enumerate(self.totals) if self.users.get(total)]
            if set(needed) <= set(self.live):
                break
            self.live = sorted({*self.live, *needed})

    def _find_users(self) -> None:
        """A user is an op that something live depends on, or the position of a live result."""
        self.users: dict[Any, list[Any]] = {}
        for position in self.live:
            self.users.setdefault(self.yielded[position], []).append(position)
        for op in reversed(self.ops):
            inside = [op, *ops_in(op)]
            may_fail = any(inner.name in ("cf.assert", "func.call") for inner in inside)
            if may_fail or any(result in self.users for result in op.results):
                for x in (x for inner in inside for x in inner.operands):
                    self.users.setdefault(x, []).append(op)

    def fold(self, position: int) -> _Fold | None:
        total, steps, kinds = self.totals[position], [], set[str]()
        while len(users := self.users.get(total, [])) == 1 and not isinstance(users[0], int):
            (op,) = users
            if (kind := reductions.instruction_of(op, total)) is None:
                return None
            kinds.add(kind)
            steps.append((op, total))
            total = op.result
        is_yielded = len(users) == 1 and users[0] == position
        return _Fold(kinds.pop(), steps) if is_yielded and len(kinds) == 1 else None


def _walked(affine_map: Any) -> list[int | None]:
    """For each axis, the loop that is its whole index, if one is."""
    return [x.position if isinstance(x, ir.AffineDimExpr) else None for x in affine_map.results]


class _Generic:
    def __init__(self, reader: Reader, op: Any, operands: Sequence[Item]) -> None:
        self.reader, self.op, self.body = reader, op, _Body(op)
        self.maps = [x.value for x in op.attributes["indexing_maps"]]
        self.first_result = len(operands) - len(op.results)
        self.operands = list(operands)
        tensors = {
            i: reader.tensor(x) for i, x in enumerate(operands) if is_tensor(op.operands[i].type)
        }
        extents: dict[int | None, Size] = {}
        for i, x in tensors.items():
            for loop, size in zip(_walked(self.maps[i]), x.shape, strict=True):
                if loop not in extents or (
                    isinstance(size, int) and not isinstance(extents[loop], int)
                ):
                    extents[loop] = size
        self.extents = [extents[loop] for loop in range(len(op.attributes["iterator_types"]))]
        for i, x in tensors.items():
            axes = zip(_walked(self.maps[i]), x.shape, strict=True)
            self.operands[i] = with_shape(
                x, [n if loop is None else extents[loop] for loop, n in axes]
            )
        self.initial = [*map(reader.tensor, self.operands[self.first_result :])]

    def carried_loops(self, position: int) -> set[int]:
        """The loops in which a result's element may be met again."""
        own = _walked(self.maps[self.first_result + position])
        return {loop for loop, extent in enumerate(self.extents) if extent != 1 and loop not in own}

    def _run_body(
        self, lanes: Lanes, index: Sequence[Item], results: Sequence[Value]
    ) -> list[Value]:
        arguments, args = self.op.regions[0].blocks[0].arguments, list[Item]()
        for i, x in enumerate([*self.operands[: self.first_result], *results]):
            if is_tensor(self.op.operands[i].type):
                x = accesses.read(lanes, lanes.tensor(x), lanes.apply(self.maps[i], index))
            args.append(self.reader.as_stated(x, arguments[i].type))
        with self.reader.changed(lanes=lanes, index=index):
            return self.reader.tensors(self.op.regions[0], args)

    def _place(self, lanes: Lanes, index: Sequence[Item], position: int) -> list[Item]:
        return lanes.apply(self.maps[self.first_result + position], index)

    def at_once(self, folds: dict[int, _Fold]) -> list[Value]:
        lanes, results = Lanes.over(self.extents), list(self.initial)
        yielded = self._run_body(lanes, lanes.index, results)
        for i in self.body.live:
            place = self._place(lanes, lanes.index, i)
            if i not in folds:
                results[i] = accesses.write(lanes, results[i], place, yielded[i])
                continue
            with self.reader.changed(lanes=lanes):
                terms = folds[i].terms(self.reader)
            add = functools.partial(reductions.fold, lanes, place, folds[i].instruction)
            results[i] = functools.reduce(add, terms, results[i])
        return results

    def in_turn(self) -> list[Value]:
        live = self.body.live
        carried = sorted(set().union(*map(self.carried_loops, live)))
        lanes = Lanes.over([1 if i in carried else n for i, n in enumerate(self.extents)])

        def step(trip: Value, *state: Value) -> list[Value]:
            index, results = list[Item](lanes.index), list(self.initial)
            for loop in reversed(carried[1:]):
                extent = ops.size(self.extents[loop])
                trip, index[loop] = trip // extent, trip % extent
            index[carried[0]] = trip
            for i, x in zip(live, state, strict=True):
                results[i] = x
            yielded = self._run_body(lanes, index, results)
            return [
                accesses.write(lanes, results[i], self._place(lanes, index, i), yielded[i])
                for i in live
            ]

        trips = dims.product(self.extents[loop] for loop in carried)
        final = dict(
            zip(live, ops.repeat(trips, [self.initial[i] for i in live], step), strict=True)
        )
        return [final.get(i, x) for i, x in enumerate(self.initial)]


@rule("linalg.generic")
def _(reader: Reader, op: Any, *operands: Item) -> list[Value]:
    generic = _Generic(reader, op, operands)
    body = generic.body
    if 0 in generic.extents:
        return generic.initial
    dependent = [
        i for i in body.live if generic.carried_loops(i) and body.users.get(body.totals[i])
    ]
    folds = {i: fold for i in dependent if (fold := body.fold(i))}
    return generic.at_once(folds) if len(folds) == len(dependent) else generic.in_turn()


@rule("linalg.index")
def _(reader: Reader, op: Any) -> Item:
    return reader.index[int(op.attributes["dim"].value)]
