"""Optimisers and gradient clipping, over nested tuples, lists and dicts, in public ops.

Called in a graph they become part of it, so that a whole training step is one native call. Called
outside, each is a graph of its own.
"""

import abc
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from opweave import trees
from opweave.dialect.core.nodes import Value
from opweave.dsl import ops
from opweave.dsl.graphs import graph
from opweave.dtypes import DType, as_dtype, compute_dtype
from opweave.errors import ArgumentError, DTypeError, ShapeError
from opweave.runtime.call import nests
from opweave.runtime.memory.array import Buffer, is_mutable, to_numpy
from opweave.runtime.mpi import World

__all__ = [
    "SGD",
    "AdamW",
    "Optimizer",
    "buffers",
    "cast_floats",
    "clip_grad_norm",
    "load",
    "mean_over_ranks",
]

Tree = Any  # Nested tuples, lists and dicts of tensors or buffers.

BUCKET_BYTES = 2**25
_BUCKET_TENSORS = 128  # One op takes at most 256 runs of operands that differ in type.


def buffers(tree: Tree, device: str = "cpu") -> Tree:
    """A copy of each array as a `dsl.Buffer` on `device`."""
    return trees.map_leaves(lambda x: Buffer(x, device), tree)


def load(tree: Tree) -> Tree:
    """In a graph: the contents of each buffer. Tensors stay as they are."""
    return trees.map_leaves(lambda x: ops.buffer_load(x) if _is_buffer(x) else x, tree)


def cast_floats(tree: Tree, dtype: DType) -> Tree:
    """In a graph: each float tensor or buffer as a tensor of `dtype`.

    Cast f32 parameters to bf16 inside the loss function, and their gradients come back as f32.
    """
    return trees.map_leaves(
        lambda x: ops.cast(x, dtype) if as_dtype(x.dtype).is_float() else x, load(tree)
    )


def _is_buffer(x: Any) -> bool:
    return x.is_buffer if isinstance(x, Value) else is_mutable(x)


def _widened(x: Value) -> Any:
    return ops.cast(x, compute_dtype(x.dtype))


def _check_floats(name: str, tree: Tree) -> None:
    for path, x in trees.with_paths(tree):
        if not (dtype := as_dtype(x.dtype)).is_float():
            raise DTypeError(f"{nests.label(name, path)} must hold floats, not {dtype}")


def _leaves_like(params: Tree, name: str, tree: Tree) -> list[Value]:
    """The leaves of `tree`, which must have the nesting and the shapes of `params`."""
    expected, structure = trees.flatten(params)
    paths = structure.paths()
    try:
        found: list[Any] = structure.flatten_up_to(tree)
    except ValueError:
        raise ArgumentError(
            f"{name} must be nested as params, {structure}, not {trees.structure(tree)}"
        ) from None
    for path, x, like in zip(paths, found, expected, strict=True):
        if not isinstance(x, Value) or x.shape != like.shape:
            given = x.type if isinstance(x, Value) else x
            raise ShapeError(
                f"{nests.label(name, path)} is {given}, but its parameter is {like.type}"
            )
    return found


def _check_range(name: str, value: float, below: float = math.inf) -> None:
    if not 0 <= value < below:
        raise ArgumentError(f"{name} must be at least 0 and less than {below}, not {value}")


def clip_grad_norm(grads: Tree, max_norm: Any) -> tuple[Tree, Any]:
    """`grads` scaled so that their joint 2-norm is at most `max_norm`, and that norm before."""
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ArgumentError(f"clip_grad_norm: max_norm must be at least 0, not {max_norm}")
    return _clip_grad_norm(grads, max_norm)  # type: ignore[no-any-return]


@graph
def _clip_grad_norm(grads: Tree, max_norm: Value) -> tuple[Tree, Value]:
    _check_floats("grads", grads := load(grads))
    wide = map(_widened, trees.leaves(grads))
    squares = [ops.reshape(ops.sum(g * g, axis=None), []) for g in wide]
    norm = ops.sqrt(sum(squares, ops.constant(0.0)))
    scale = ops.min(max_norm / (norm + 1e-6), 1.0)
    return trees.map_leaves(lambda g: ops.cast(_widened(g) * scale, g.dtype), grads), norm


def mean_over_ranks(tree: Tree, world: World, bucket_bytes: int = BUCKET_BYTES) -> Tree:
    """Each float tensor averaged over the ranks of `world`, as data parallelism needs of gradients.

    Tensors travel together, in one all-reduce for each bucket of up to `bucket_bytes`.
    """
    if not isinstance(world, World):
        raise ArgumentError(f"mean_over_ranks: world must be dsl.world(), not {world!r}")
    if not isinstance(bucket_bytes, int) or bucket_bytes < 0:
        raise ArgumentError(f"mean_over_ranks: bucket_bytes is a size, not {bucket_bytes!r}")
    return _mean_over_ranks(tree, world, bucket_bytes)


@graph(static_argnames=("world", "bucket_bytes"))
def _mean_over_ranks(tree: Tree, world: World, bucket_bytes: int) -> Tree:
    _check_floats("tree", tree := load(tree))
    if world.size == 1:
        return tree
    means = {}
    for bucket in _buckets(trees.leaves(tree), bucket_bytes):
        flat = [ops.reshape(_widened(x), [x.type.size]) for x in bucket]
        (total,) = ops.allreduce([ops.concat(flat)], world)
        for x, part in zip(bucket, ops.split(total, [x.shape[0] for x in flat]), strict=True):
            means[x] = ops.cast(ops.reshape(part, x.shape) / world.size, x.dtype)
    return trees.map_leaves(means.__getitem__, tree)


def _buckets(tensors: list[Value], most_bytes: int) -> list[list[Value]]:
    """Runs of tensors on one device with one width. A large or symbolic one travels alone."""
    buckets: list[list[Value]] = []
    filling: dict[Any, tuple[list[Value], float]] = {}  # With the room that is left in each.
    for x in tensors:
        kind = x.device, (dtype := compute_dtype(x.dtype))
        size = x.type.num_elements() * dtype.size_in_bytes if x.type.is_static else math.inf
        bucket, room = filling.get(kind, ([], -1))
        if size > room or len(bucket) == _BUCKET_TENSORS:
            buckets.append(bucket := [])
            room = most_bytes
        bucket.append(x)
        if size <= room:
            filling[kind] = bucket, room - size
    return buckets


class Optimizer(abc.ABC):
    """An update rule. Its state is a dict: the count `"step"`, and a nest like the parameters for
    each name in `slots`. f16 and bf16 parameters get f32 state, and are updated in f32.
    """

    lr: float

    @property
    @abc.abstractmethod
    def slots(self) -> tuple[str, ...]:
        """The names of the tensors that are kept for each parameter."""

    @abc.abstractmethod
    def rule(self, lr: Any, step: Value, param: Value, grad: Value, *kept: Value) -> list[Value]:
        """One parameter's next value, then those of its slots. `step` counts from 1."""

    def init(self, params: Tree) -> dict[str, Tree]:
        """The state before the first step: buffers if the parameters are, and otherwise arrays."""
        leaves = trees.leaves(params)
        in_place = any(map(_is_buffer, leaves))
        device = next((x._device_name for x in leaves if is_mutable(x)), "cpu")

        def zeros(shape: Any, dtype: DType) -> Any:
            array = np.zeros([*map(int, shape)], dtype.to_numpy())
            return Buffer(array, device) if in_place else array

        params = trees.map_leaves(lambda x: x if isinstance(x, Value) else to_numpy(x), params)
        _check_floats("params", params)
        return {"step": zeros([], DType.int64)} | {
            name: trees.map_leaves(
                lambda x: zeros(x.shape, compute_dtype(as_dtype(x.dtype))), params
            )
            for name in self.slots
        }

    @graph
    def update(self, params: Tree, grads: Tree, state: Tree, lr: Any = None) -> tuple[Tree, Tree]:
        """The next parameters and state, as new tensors. `lr` overrides the learning rate."""
        params, grads, state = load((params, grads, state))
        if not isinstance(state, dict) or set(state) != {"step", *self.slots}:
            raise ArgumentError(
                f"the state of {type(self).__name__} is a dict of {['step', *self.slots]}",
                "Make it with init(params). The arguments are params, grads, state.",
            )
        if lr is not None and lr.rank:
            raise ShapeError(f"lr must be a scalar, but is {lr.type}")
        _check_floats("params", params)
        leaves, structure = trees.flatten(params)
        slopes = _leaves_like(params, "grads", grads)
        slots = [_leaves_like(params, f"state[{name!r}]", state[name]) for name in self.slots]
        step, rows = state["step"] + 1, []
        for param, grad, *kept in zip(leaves, slopes, *slots, strict=True):
            wide = (ops.cast(x, compute_dtype(param.dtype)) for x in (param, grad, *kept))
            results = self.rule(self.lr if lr is None else lr, step, *wide)
            rows.append(
                [ops.cast(new, old.dtype) for new, old in zip(results, [param, *kept], strict=True)]
            )
        params, *kept = (
            structure.unflatten([row[i] for row in rows]) for i in range(1 + len(slots))
        )
        return params, {"step": step, **dict(zip(self.slots, kept, strict=True))}

    @graph
    def step(self, params: Tree, grads: Tree, state: Tree, lr: Any = None) -> None:
        """Does `update` in place, on parameters and state that are buffers."""
        for name, tree in (("params", params), ("state", state)):
            for path, x in trees.with_paths(tree):
                if not _is_buffer(x):
                    raise ArgumentError(
                        f"step works in place, but {nests.label(name, path)} is not a buffer",
                        "Make buffers with optim.buffers, or get new tensors from update.",
                    )
        targets: Tree = params, state
        trees.map_leaves(ops.buffer_store, targets, self.update(params, grads, state, lr))


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, as `torch.optim.SGD`."""

    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            _check_range(name, getattr(self, name))
        if self.nesterov and (self.dampening or not self.momentum):
            raise ArgumentError("nesterov needs momentum, and no dampening")

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def rule(self, lr: Any, step: Value, param: Value, grad: Value, *kept: Value) -> list[Value]:
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if not self.momentum:
            return [param - lr * grad]
        damped = ops.where(step == 1, grad, (1 - self.dampening) * grad) if self.dampening else grad
        velocity = self.momentum * kept[0] + damped
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return [param - lr * direction, velocity]


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            _check_range(name, getattr(self, name))
        if len(self.betas) != 2:
            raise ArgumentError(f"betas must be a pair, not {self.betas}")
        for beta in self.betas:
            _check_range("each of betas", beta, below=1)

    @property
    def slots(self) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def rule(self, lr: Any, step: Value, param: Value, grad: Value, *kept: Value) -> list[Value]:
        (first, second), count = self.betas, ops.cast(step, param.dtype)
        mean = first * kept[0] + (1 - first) * grad
        square = second * kept[1] + (1 - second) * grad * grad
        spread = ops.sqrt(square) * ops.rsqrt(_filled_share(second, count)) + self.eps
        change = lr / _filled_share(first, count) * (mean / spread)
        return [param * (1 - lr * self.weight_decay) - change, mean, square]


def _filled_share(beta: float, count: Value) -> Any:
    """`1 - beta**count`, without the cancellation that costs f32 three digits at 0.999."""
    return -ops.expm1(count * (math.log(beta) if beta else -math.inf))
