"""Threads, forks, signals, exhausted memory and disks, huge tensors and long runs."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from effort import long
from numpy.testing import assert_allclose, assert_array_equal

from opweave import dsl, runtime
from opweave.compiler import compiling
from opweave.dsl import DType, TensorType, ops
from opweave.errors import IRError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")
W = np.arange(64 * 64, dtype=np.float32).reshape(64, 64) % 5


def in_child(work, seconds=120):
    """Runs `work` in a forked process, which may change its limits, and which must not hang."""
    if child := os.fork():
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
        return
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        work()
        os._exit(0)
    except BaseException as error:
        sys.__excepthook__(type(error), error, error.__traceback__)
    finally:
        os._exit(1)


def memory(field):
    """The `VmSize` or `VmRSS` of this process, in bytes."""
    gc.collect()
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


class Mallinfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            *("arena", "ordblks", "smblks", "hblks", "hblkhd"),
            *("usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"),
        )
    ]


LIBC = ctypes.CDLL(None)
counts_malloc = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


def allocated():
    """The bytes that `malloc` has given out and not got back."""
    gc.collect()
    LIBC.mallinfo2.restype = Mallinfo
    info = LIBC.mallinfo2()
    return info.uordblks + info.hblkhd


@contextlib.contextmanager
def switching_often():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def test_eight_threads_trace_compile_and_call_at_once():
    shared, together = dsl.graph(lambda x: x @ W, inputs=["f32[n, 64]"]), threading.Barrier(8)
    text = shared.mlir()

    def work(i):
        def loss(x):
            together.wait(60)  # So all eight traces are open at the same time.
            return ops.sum(x * x * i, [0, 1])[0, 0]

        slope, x = dsl.graph(dsl.grad(loss)), np.full((300 + i, 64), i, np.float32)
        for _ in range(30):
            assert_array_equal(shared(slope(x)), 2 * i * x @ W)
        with pytest.raises(IRError, match=f"f{i}x") as caught:
            dsl.from_mlir(text.replace("ow.matmul", f"ow.f{i}x"))
        assert str(caught.value).count("error:") == 1

    with switching_often(), ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert shared.cache_info()[:2] == (8 * 30 - 1, 1)
    assert gc.isenabled()


def test_a_fork_while_other_threads_call_trace_and_compile(monkeypatch):
    x, product, done = np.ones((300, 64), np.float32), dsl.graph(lambda x: x @ W), threading.Event()
    parent, tracing, before = os.getpid(), threading.Event(), product(x)
    lowering, lowered = threading.Event(), compiling.lowered

    @dsl.graph
    def stuck(x):
        if os.getpid() == parent:
            tracing.set()
            done.wait(120)
        return x + 2

    def call():
        while not done.is_set():
            assert_array_equal(product(x), before)

    def compile_():
        assert dsl.graph(lambda x: x * 77)(1).item() == 77

    def lowered_slowly(*args, **options):
        lowering.set()
        time.sleep(0.1)
        return lowered(*args, **options)

    def child():
        assert_array_equal(stuck(product(x)), x @ W + 2)
        assert_array_equal(before, x @ W)

    monkeypatch.setattr(compiling, "lowered", lowered_slowly)
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(stuck, x), pool.submit(call), pool.submit(compile_)]
        try:
            assert tracing.wait(60) and lowering.wait(60)
            in_child(child)
            in_child(lambda: in_child(child))
        finally:
            done.set()
    assert_array_equal(others[0].result(), x + 2)
    assert [other.result() for other in others[1:]] == [None, None]


dsl.register_callback("hard_use.negate")(np.negative)


def forever(step, x):
    return ops.while_loop([x], lambda x: ops.constant(True), lambda x: [step(x)])[0]


def briefly(x):
    return ops.while_loop([x, 0], lambda x, i: i < 2, lambda x, i: [x + 1, i + 1])[0]


STEPS = {
    "tiny": lambda x: x + 1,
    "heavy": lambda x: ops.tanh(x @ W),
    "nested": briefly,
    "inner": lambda x: forever(ops.cos, x),
    "callback": lambda x: ops.custom("hard_use.negate", None, [x], [x.type])[0],
}


@pytest.mark.parametrize("kind", STEPS)
def test_ctrl_c_stops_an_endless_loop(kind):
    @dsl.graph
    def spin(x, endless):
        return ops.cond(endless, [x.type], lambda: forever(STEPS[kind], x), lambda: x * 2)[0]

    def interrupt():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
        start = time.thread_time()
        with pytest.raises(KeyboardInterrupt):
            spin(x, True)
        assert time.thread_time() - start < 1
        assert_array_equal(spin(x, False), x * 2)

    x = np.ones((20_000, 64) if kind == "heavy" else 3, np.float32)
    spin(x, False)
    in_child(interrupt, 30)


def test_a_signal_handler_that_returns_lets_a_loop_go_on():
    @dsl.graph
    def count(stop):
        return ops.while_loop([0], lambda i: ops.buffer_load(stop) == 0, lambda i: [i + 1])[0]

    def run():
        signal.signal(signal.SIGUSR1, lambda *_: np.asarray(stop).fill(1))
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        assert count(stop).item() > 0

    stop = dsl.Buffer(np.int32(0))
    count.compile(stop)
    in_child(run, 30)


def test_python_exits_cleanly_while_a_daemon_thread_loops():
    program = """
import atexit, threading, time
from opweave import dsl
spin = dsl.graph(lambda x: dsl.ops.while_loop([x], lambda x: x > 0, lambda x: [x * 1.0])[0])
spin(0.0)
threading.Thread(target=spin, args=[1.0], daemon=True).start()
class Late:
    def __del__(self, sleep=time.sleep): sleep(0.25)
late = Late()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, b"")


def temporary(x, n):
    return ops.sum(ops.cumsum(ops.broadcast_to(x, [n]), 0), 0)


IMPOSSIBLE = {
    "result": lambda x: ops.broadcast_to(x, [2**50]),
    "arena": lambda x: temporary(x, 2**50),
    "wrapping arena": lambda x: [temporary(ops.cast(x, DType.float64) + i, 2**60) for i in (1, 2)],
    "product": lambda x: (y := ops.cumsum(ops.broadcast_to(x, [2**28, 2**28]), 0)) @ y,
    "sort": lambda x: ops.argsort(ops.broadcast_to(x, [2**50]))[0],
    "buffer": lambda x: ops.buffer_load(ops.buffer_create(dsl.BufferType(x.dtype, [2**50])))[0] + x,
    "buffer of 2^63 bytes": lambda x: ops.buffer_load(
        ops.buffer_create(dsl.BufferType(DType.float64, [2**60]))
    ),
}


@pytest.mark.parametrize("kind", IMPOSSIBLE)
def test_an_impossible_allocation_is_a_memory_error(kind):
    with pytest.raises(MemoryError):
        dsl.graph(IMPOSSIBLE[kind])(np.float32(1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_that_runs_out_midway_is_given_back():
    @dsl.graph(inputs=["u8[n]"])
    def three(x):
        return x + 1, ops.cumsum(x, 0), x * 3

    def run():
        limit = memory("VmSize") + 2**28 + 2**27
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        for _ in range(3):
            with pytest.raises(MemoryError):
                three(x)
        assert [y[-1] for y in three(x[: 2**26])] == [1, 0, 0]

    x = np.zeros(2**27 + 2**24, np.uint8)
    three(x[:1])
    in_child(run)


def test_a_full_cache_folder_only_costs_time(tmp_path, monkeypatch):
    def run():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # Each write fails partway.
        assert dsl.graph(lambda x: x + 4)(1).item() == 5

    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))
    in_child(run)
    assert not list(tmp_path.iterdir())


def test_a_read_only_cache_folder_is_read_and_only_costs_time(monkeypatch, request):
    made = tempfile.TemporaryDirectory()  # Unlike pytest's, another user can reach it.
    request.addfinalizer(made.cleanup)
    tmp_path = Path(made.name)

    def old(x):
        return x + 5

    def run():
        if os.geteuid() == 0:  # Modes do not bind root.
            os.seteuid(65534)
        assert dsl.graph(lambda x: x + 6)(1).item() == 7
        monkeypatch.setattr(compiling, "lowered", None)
        assert dsl.graph(old)(1).item() == 6

    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path))
    dsl.graph(old)(1)
    entries = sorted(tmp_path.iterdir())
    tmp_path.chmod(0o555)
    in_child(run)
    assert sorted(tmp_path.iterdir()) == entries


HUGE = 2**31 + 2**12 + 5


def test_indices_past_2_to_the_31():
    """The pages of `np.zeros` that are never touched take no memory."""
    x, at = np.zeros(2**32 + 2**17, np.uint8), np.array([-1, 2**31, 2**32 + 1, 7])
    x[at] = 1, 2, 3, 4

    @dsl.graph(inputs=["u8[n]", None])
    def pick(x, at):
        rows = ops.reshape(x[: x.shape[0] // 64 * 64], [-1, 64])
        return ops.gather(x, at, 0), x[1 :: 2**31], rows[-1], ops.gather(rows, at[1:] // 64, 0).T

    expected = x[at], x[1 :: 2**31], x[-64:], x.reshape(-1, 64)[at[1:] // 64].T
    for found, wanted in zip(pick(x, at), expected, strict=True):
        assert_array_equal(found, wanted)


@long
@pytest.mark.parametrize("size", [HUGE, "n"])
def test_vectors_past_2_to_the_31_elements(size):
    def run(function, *args):
        inputs = [TensorType(DType.uint8, [size]), *[None] * len(args)]
        return np.asarray(dsl.graph(function, inputs=inputs)(x, *args))

    def differs(y, usual):
        parts = range(0, len(y), 2**26)
        return {i + j: y[i + j] for i in parts for j in np.flatnonzero(y[i : i + 2**26] != usual)}

    x, last = np.zeros(HUGE, np.uint8), HUGE - 1
    x[[3, 2**31, last]] = 1, 2, 3
    assert differs(run(lambda x: x * 2 + 1), 1) == {3: 3, 2**31: 5, last: 7}
    assert differs(run(lambda x: x[::-1]), 0) == {0: 3, last - 2**31: 2, last - 3: 1}
    assert differs(run(lambda x: ops.pad(x, [2, 1])), 0) == {5: 1, 2**31 + 2: 2, last + 2: 3}
    assert run(lambda x: ops.sum(ops.cast(x, DType.int64) + 1, 0)) == HUGE + 6
    assert_allclose(run(lambda x: ops.mean(ops.cast(x, DType.float32) + 1, 0)), 1, rtol=1e-5)
    assert run(lambda x: ops.argmax(x, 0)) == last
    assert run(lambda x: ops.cumsum(x, 0))[[2, 2**31 - 1, 2**31, last]].tolist() == [0, 1, 3, 6]
    scattered = run(lambda x, at: ops.scatter_add(x, np.uint8([9]), at, 0), np.array([last - 1]))
    assert differs(scattered, 0) == {3: 1, 2**31: 2, last - 1: 9, last: 3}


@long
def test_matrices_past_2_to_the_31_elements():
    rows, columns = 2**21 + 3, 2**10 + 1
    x, w = np.zeros((rows, columns), np.int8), W.ravel()[: columns * 3].reshape(columns, 3)
    x[-1], x[5, 7] = np.arange(columns) % 11, 2

    def floats(x):
        return ops.cast(x, DType.float32)

    assert_array_equal(np.asarray(dsl.graph(lambda x: x.T)(x))[:, [5, -1]], x[[5, -1]].T)
    assert_array_equal(dsl.graph(lambda x: ops.sum(floats(x), 0))(x)[0], x[5] + x[-1])
    assert_array_equal(dsl.graph(lambda x: ops.max(x, axis=1))(x)[[0, 5, -1], 0], [0, 2, 10])
    tall = np.zeros((rows, columns), np.float32)
    tall[[5, -1]] = x[[5, -1]]
    assert_array_equal(dsl.graph(lambda x: x @ w)(tall)[[0, 5, -1]], tall[[0, 5, -1]] @ w)
    store = dsl.graph(lambda b, at: ops.buffer_store_slice(b, ops.constant(w[:, 0]), [at]))
    store(dsl.Buffer.sharing(tall), rows - 2)
    assert_array_equal(tall[-2], w[:, 0])


def growth_over_calls(count):
    """In resident bytes, allocated bytes and Python objects."""

    @dsl.graph(inputs=["f32[n, 64]", "i64[]", None])
    def step(x, at, total):
        ops.buffer_store(total, ops.buffer_load(total) + 1)
        return {"y": briefly(ops.softmax(x @ W)), "z": STEPS["callback"](ops.gather(x, at, 0))}

    def run(count):
        for i in range(count // 2):  # Of all sizes, some converted, and some failing.
            assert plain(W[: i % 64], 1.5).shape == (i % 64, 64)
            with contextlib.suppress(IndexError):
                step(W.T[: i % 9] if i % 16 == 0 else W[: i % 9], np.array(1), total)

    plain = dsl.graph(lambda x, scale: x * scale, inputs=["f32[n, 64]", None])
    total = dsl.Buffer(np.int64(0))
    run(1000)
    resident, heap, objects = memory("VmRSS"), allocated(), sys.getallocatedblocks()
    run(count)
    return memory("VmRSS") - resident, allocated() - heap, sys.getallocatedblocks() - objects


@counts_malloc
@pytest.mark.parametrize("count", [10_000, pytest.param(100_000, marks=long)])
def test_memory_is_flat_over_many_calls(count):
    # In the heap that earlier tests left, `VmRSS` rises when a free page is first used, and stays
    # level while a leak fills a hole. So the calls get a new process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        resident, heap, objects = fresh.submit(growth_over_calls, count).result()
    assert resident < 2**18
    assert heap < 2**16
    assert objects < 500


def empty_bounded_caches():
    """They take thousands of compiles to fill, and until then look like a leak."""
    modules = [module for name, module in sys.modules.items() if name.startswith("opweave")]
    for found in (x for module in modules for x in vars(module).values()):
        if hasattr(found, "cache_parameters") and (found.cache_parameters()["maxsize"] or 0) > 100:
            found.cache_clear()


@long
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_a_thousand_compiles(tmp_path):
    def run(sizes):
        for n in sizes:
            w = np.resize(W, (n, 7))
            executable = dsl.graph(lambda x, w=w, n=n: ops.relu(x @ w) + n).compile(w.T)
            assert_array_equal(executable(w.T), w.T @ w + n)
            if n % 20 == 0:
                executable.save(tmp_path / "saved")
                runtime.load(tmp_path / "saved")(w.T)
                empty_bounded_caches()

    run(range(1400, 1500))
    before = memory("VmRSS")
    run(range(1500, 2500))
    print(grown := memory("VmRSS") - before, "bytes more")
    assert grown < 2**23
