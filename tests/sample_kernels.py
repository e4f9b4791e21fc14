"""Kernels that are written by hand, and a way to run one with each of a back end's candidates."""

import numpy as np

from opweave import dims
from opweave.compiler import compiling
from opweave.compiler.backends import backend_for
from opweave.devices import DeviceRef
from opweave.dialect import ops
from opweave.dialect.core import graph, scalar
from opweave.dialect.core.combiners import Combiner
from opweave.dialect.core.scalar import Loop, Memory, load
from opweave.dialect.core.types import TensorType
from opweave.dtypes import DType
from opweave.kernel.stages import Kernel, Stage, offset_of
from opweave.lowering.schedules import forcing
from opweave.passes.module import Module, check_module
from opweave.runtime.call.linking import Linked
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.gpu.discovery import open_gpu

F32, I32 = DType.float32, DType.int32


def loops(*extents):
    return tuple(Loop.new(number, extent) for number, extent in enumerate(extents))


def elimination(batch=19, n=4):
    """LU without pivoting, in place: step `k` changes the rows below it, from right to left."""
    x, y = Memory(F32, (batch, n, n)), Memory(F32, (batch, n, n))
    every = loops(batch, n, n, n)
    b, k, i, j = (loop.dim for loop in every)
    j = n - 1 - j
    own, factor = load(y, [b, i, j]), load(y, [b, i, k]) / load(y, [b, k, k])
    changed = scalar.select(scalar.nonnegative(k - j), factor, own - factor * load(y, [b, k, j]))
    value = scalar.select(scalar.nonnegative(i - k - 1) & scalar.nonnegative(j - k), changed, own)
    offset = dims.flatten([b, i, j], y.shape)
    return Kernel([x], [y], [Stage("sequence", y, every, offset, value, every[1:])])


def scan(combiner, axis, **options):
    x, y, every = Memory(I32, (21, 37)), Memory(I32, (21, 37)), loops(21, 37)
    value = load(x, [loop.dim for loop in every])
    stage = Stage("scan", y, every, offset_of(every), value, (every[axis],), combiner, **options)
    return Kernel([x], [y], [stage])


def scatter(combiner):
    """Row `i` of the updates goes to row `i % 3`."""
    x, updates, y = Memory(I32, (3, 21)), Memory(I32, (8, 21)), Memory(I32, (3, 21))
    i, j = every = loops(8, 21)
    offset, value = (
        (i.dim - dims.quotient(i.dim, 3) * 3) * 21 + j.dim,
        load(updates, [i.dim, j.dim]),
    )
    return Kernel([x, updates], [y], [Stage("scatter", y, every, offset, value, (i,), combiner)])


KERNELS = {
    "elimination": elimination(),
    "scan.mul": scan(Combiner.MUL, 0),
    "scan.max": scan(Combiner.MAX, 1, exclusive=True),
    "scan.xor": scan(Combiner.XOR, 1, reverse=True),
    **{f"scatter.{x.value}": scatter(x) for x in (Combiner.MUL, Combiner.MIN, Combiner.AND)},
}


def arguments(kernel):
    rng = np.random.default_rng(0)
    return [
        rng.integers(-99, 99, x.shape, np.int32) | 1
        if x.dtype is I32
        else np.float32(rng.random(x.shape) + 4 * np.eye(x.shape[-1]))
        for x in kernel.inputs
    ]


def with_each_candidate(run):
    """What `run` gives with the first candidate of every kernel, with the second, and so on."""
    position, most = 0, 1
    while position < most:

        def choose(kernel, candidates, position=position):
            nonlocal most
            most = max(most, len(candidates))
            return candidates[position % len(candidates)]

        with forcing(choose):
            found = run()
        yield found
        position += 1


def launched(kernel, args, device="cpu"):
    place = DeviceRef.from_device(device)
    given, made = (
        [TensorType(x.dtype, x.shape, place) for x in side]
        for side in (kernel.inputs, kernel.outputs)
    )
    with graph.isolated():
        body = graph.build(given, lambda *xs: ops.launch(xs, "kernel", [], made))
    check_module(module := Module([graph.Function("main", body, [])], {"kernel": kernel}))
    gpu = open_gpu(device) if place.is_gpu() else None
    program = backend_for(compiling.target_of(gpu) if gpu else Machine.host()).compile(module)
    results = Linked(program, compiling.support_library, gpu).entry(program.plans[0]).call(*args)
    return np.asarray(results).ravel()
