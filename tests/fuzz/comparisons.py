"""What is done with a program. Each comparison raises if something differs."""

import contextlib
import ctypes
import functools
from unittest import mock

import numpy as np

from fuzz.oracle import Expectation, MismatchError
from opweave import dsl
from opweave.dialect import convert, mlir, registration
from opweave.dsl import compiling, ops
from opweave.lowering import stages
from opweave.passes import fuse
from opweave.runtime.abi import POOL_WORDS, Pool
from opweave.runtime.machine import Machine

AVX2 = "+avx,+avx2,+fma,+f16c"


@contextlib.contextmanager
def _one_thread():
    address = compiling.support_library().addresses["opweave_pool"]
    pool = (ctypes.c_int64 * POOL_WORDS).from_address(address)
    threads, pool[Pool.THREADS] = pool[Pool.THREADS], 1
    try:
        yield
    finally:
        pool[Pool.THREADS] = threads


def _call(graph, names, arrays, device="cpu"):
    """The results, and then every argument as the call leaves it."""
    pairs = zip(names, arrays, strict=True)
    args = [dsl.Buffer(x, device) if name[0] == "b" else x.copy() for name, x in pairs]
    return [np.asarray(x) for x in (*graph(*args), *args)]


def _call_on_one_and_many_threads(graph, names, arrays):
    with _one_thread():
        alone = _call(graph, names, arrays)
    for i, (x, y) in enumerate(zip(alone, _call(graph, names, arrays), strict=True)):
        if x.tobytes() != y.tobytes():
            raise MismatchError(f"value {i} on several threads is not that on one")
    return alone


def _expectations(program):
    return [Expectation(program, call) for call in range(len(program.calls))]


def with_reference(program, expectations=None, what="fused"):
    graph = program.graph()
    for call, expected in enumerate(expectations or _expectations(program)):
        found = _call_on_one_and_many_threads(graph, program.parameters, expected.arguments)
        expected.check(found, f"{what}, call {call}")


@contextlib.contextmanager
def without_fusion():
    """No canonicalization, and a kernel for each primitive."""
    apart = functools.partial(fuse.group_into_kernels, fuse=False)
    with (
        mock.patch.object(fuse, "group_into_kernels", apart),
        mock.patch.dict(stages.STAGES, fused=["fuse"]),
    ):
        yield


def unfused(program):
    expectations = _expectations(program)
    with_reference(program, expectations)
    with without_fusion():
        with_reference(program, expectations, "unfused")


def reparsed(program):
    """Each pass gets the parse of the printed IR, which must print the same again."""

    def through_text(module):
        text = mlir.to_text(module)
        parsed = registration.parse(text)
        if mlir.to_text(parsed) != text:
            raise MismatchError(f"this IR prints otherwise after it is parsed:\n{text}")
        return parsed

    def lowered(function, stage, stays_here):
        module = through_text(convert.write_module([function]))
        for passes in filter(None, stages.STAGES.values()):
            module = through_text(functools.reduce(_run_pass, passes, module))
        return module

    with mock.patch.object(compiling, "lowered", lowered):
        with_reference(program, what="reparsed")


def _run_pass(module, name):
    return stages.PASSES[name](module)


def narrow_vectors(program):
    """As AVX2 code, which has half the lanes and no masks."""
    host = Machine.host()
    compiling.support_library()
    narrow = Machine(host.triple, "x86-64-v3", AVX2) if host.has_masks else host
    with mock.patch.object(Machine, "host", lambda: narrow):
        with_reference(program, what="AVX2")


def on_gpu(device, program):
    expectations = _expectations(program)
    with_reference(program, expectations)
    graph = program.graph(device)
    for call, expected in enumerate(expectations):
        found = _call(graph, program.parameters, expected.arguments, device)
        expected.check(found, f"{device}, call {call}")


def mapped(program):
    """The calls as the lanes of one `vmap`."""
    expectations, names = _expectations(program), program.parameters
    shared = [program.inputs[name].shared for name in names]
    columns = zip(*(expected.arguments for expected in expectations), strict=True)
    arrays = [xs[0] if same else np.stack(xs) for xs, same in zip(columns, shared, strict=True)]
    axes = tuple(None if same else 0 for same in shared)
    graph = dsl.graph(dsl.vmap(program.function(ops), axes, axis_size=len(expectations)))
    found = _call_on_one_and_many_threads(graph, names, arrays)
    shared = [False] * (len(found) - len(names)) + shared
    for lane, expected in enumerate(expectations):
        mine = [x if same else x[lane] for x, same in zip(found, shared, strict=True)]
        expected.check(mine, f"vmap, lane {lane}")
