"""What is done with a program. Each comparison raises if something differs."""

import collections
import contextlib
import ctypes
import functools
import os
import random
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from machines import apple, emulated, stand_in

from fuzz.oracle import Expectation, MismatchError
from opweave import dsl
from opweave.compiler import compiling, pipeline
from opweave.dialect import mlir
from opweave.dialect.text.parsing import parse
from opweave.dsl import ops
from opweave.errors import IRError
from opweave.lowering.schedules import forcing
from opweave.runtime.abi import POOL_WORDS, Pool
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.gpu import discovery

AVX2 = "+avx,+avx2,+fma,+f16c"
SPECIALIZE = "linalg-specialize-generic-ops"
UPSTREAM_PASSES = [
    "canonicalize", "cse", "linalg-fuse-elementwise-ops", "linalg-fold-unit-extent-dims",
    "linalg-inline-scalar-operands", SPECIALIZE, "loop-invariant-code-motion", "sccp",
]  # fmt: skip
forced = collections.Counter()  # The families of schedules drawn since a worker last reported.


@contextlib.contextmanager
def _one_thread():
    address = compiling.support_library().addresses["opweave_pool"]
    pool = (ctypes.c_int64 * POOL_WORDS).from_address(address)
    threads, pool[Pool.THREADS] = pool[Pool.THREADS], 1
    try:
        yield
    finally:
        pool[Pool.THREADS] = threads


def _arguments(names, arrays, device="cpu"):
    pairs = zip(names, arrays, strict=True)
    return [dsl.Buffer(x, device) if name[0] == "b" else x.copy() for name, x in pairs]


def _call(graph, names, arrays, device="cpu"):
    """The results, and then every argument as the call leaves it."""
    args = _arguments(names, arrays, device)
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


def with_reference(program, expectations=None, what="fused", passes=()):
    graph = program.graph(passes=passes)
    for call, expected in enumerate(expectations or _expectations(program)):
        found = _call_on_one_and_many_threads(graph, program.parameters, expected.arguments)
        expected.check(found, f"{what}, call {call}")


@contextlib.contextmanager
def without_fusion():
    """No canonicalization, and a kernel for each primitive."""
    unfused = [name for name in pipeline.FUSE if name != "group"]
    with (
        mock.patch.dict(pipeline.STAGES, fused=unfused),
        mock.patch.dict(os.environ, OPWEAVE_CACHE_DIR="off"),
    ):
        yield


def unfused(program):
    expectations = _expectations(program)
    with_reference(program, expectations)
    with without_fusion():
        with_reference(program, expectations, "unfused")


def _random(program):
    return random.Random(str(program))


def reparsed(program):
    """Each stage prints the same once it is parsed, and one is read back from MLIR and run."""
    graph = program.graph()
    for stage in pipeline.STAGES:
        text = graph.mlir(*_arguments(program.parameters, program.arguments(0)), stage=stage)
        if mlir.to_text(parse(text)) != text:
            raise MismatchError(f"this IR prints otherwise after it is parsed:\n{text}")
    passes = _random(program).choice([["canonicalize"], ["canonicalize", "fuse"]])
    with_reference(program, what=f"after {passes}", passes=passes)


def through_linalg(program):
    """Lowered to linalg, changed by some upstream passes, and read back."""
    draw = _random(program)
    upstream = draw.choices(UPSTREAM_PASSES, k=draw.randrange(4))

    def run(names):
        passes = ["canonicalize", "fuse", "to-linalg", *(f"func.func({name})" for name in names)]
        with_reference(program, what=f"after {names}", passes=passes)

    try:
        run(upstream)
    except IRError as error:
        # MLIR's pass makes an invalid op of a product with two batch axes, and we must refuse that.
        if not re.match(f"the pass {SPECIALIZE} failed: .*'linalg.batch_matmul' op", str(error)):
            raise
        run([name for name in upstream if name != SPECIALIZE])


def _family(schedule):
    kind = type(schedule)
    return f"{'GPU ' * ('.gpu.' in kind.__module__)}{kind.__name__}"


def scheduled(compare, program):
    """Another comparison, with a schedule drawn at random for each kernel."""
    draw, drawn = _random(program), []

    def choose(kernel, candidates):
        drawn.append(draw.choice(candidates))
        forced[_family(drawn[-1])] += 1
        return drawn[-1]

    try:
        with forcing(choose):
            compare(program)
    except Exception as error:
        error.add_note("The schedules were " + ", ".join(map(str, drawn)))
        raise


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


def as_on_apples_gpus(program):
    """On Vulkan, with the code for a device that has no f64."""
    with apple.narrowing():
        on_gpu("vulkan", program)


@functools.cache
def _stand_in(major):
    """A driver whose kernels are simulated, and a way to open its one device."""
    driver = stand_in.Driver()
    driver.on_launch, driver.attributes["COMPUTE_CAPABILITY_MAJOR"] = driver.simulate, major
    return driver, functools.cache(discovery._opened.__wrapped__)


def simulated(program):
    driver, opened = _stand_in(_random(program).choice([8, 9]))
    driver.calls.clear(), driver.launches.clear()
    with (
        mock.patch("opweave.runtime.gpu.cuda.driver", driver),
        mock.patch.object(discovery, "_opened", opened),
    ):
        on_gpu("cuda", program)


_support = functools.cache(compiling.support)  # The disk cache is off.


@functools.cache
def _arm(target):
    folder = tempfile.TemporaryDirectory()
    return emulated.Arm(target, Path(folder.name)), folder


def on_arm(program):
    """Saved for one of Arm's targets, and run under emulation."""
    (arm, _), graph = _arm(_random(program).choice([*emulated.CPUS])), program.graph()
    for call, expected in enumerate(_expectations(program)):
        args = _arguments(program.parameters, expected.arguments)
        with mock.patch.object(compiling, "support", _support):
            found = arm.run(graph, *args)
        left = [found.pop() if isinstance(x, dsl.Buffer) else x for x in reversed(args)]
        expected.check([*found, *reversed(left)], f"{arm.target}, call {call}")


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
