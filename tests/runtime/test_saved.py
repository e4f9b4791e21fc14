"""`Executable.save` and `runtime.load`."""

import collections
import dataclasses
import errno
import gc
import os
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import optree
import pytest
from numpy.testing import assert_array_equal

from opweave import dsl, runtime
from opweave.compiler import compiling
from opweave.dsl import ops
from opweave.errors import LoadError
from opweave.runtime.cpu import targets
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.gpu.target import TYPICAL
from opweave.runtime.memory.read_only import is_in_file
from opweave.runtime.saved import container
from opweave.runtime.saved.native import Native

HOST = Machine.host()
Pair = collections.namedtuple("Pair", "low high")

WITHOUT_MLIR = """
import sys
sys.modules["torch_mlir"] = None
import numpy as np
from opweave import runtime
from opweave.errors import LoadError

for path in sys.argv[1:]:
    try:
        layer = runtime.load(path)
        print([np.asarray(layer(np.ones((n, 70), "f4"))).sum().item() for n in (0, 1, 5)])
    except LoadError as error:
        print(error.message)
"""


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, so that products are exact."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


W, B, X = whole(70, 900), whole(900, seed=1), whole(5, 70, seed=2)


@pytest.fixture(scope="module")
def layer():
    return dsl.graph(lambda x: ops.relu(x @ W + B), inputs=["f32[batch, 70]"]).compile()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "my modèle.opweave"


@pytest.fixture
def saved(layer, path):
    layer.save(path)
    return path


@pytest.fixture(params=["native", "recompiled"])
def round_trip(request, path, monkeypatch):
    """Saves and loads, in this build with no compiler or else in a later one."""

    def run(executable):
        executable.save(path)
        with monkeypatch.context() as patch:
            if request.param == "native":
                patch.setattr(compiling, "link", None)
            else:
                rewrite(path, build="00", native=None)
            return runtime.load(path)

    return run


def rewrite(path, **changes):
    """Changes the manifest, and keeps the checksum right."""
    with open(path, "rb") as file:
        manifest, arrays = container.read(file)
    container.write(path, manifest | changes, arrays)


def assert_same(found, expected):
    assert optree.tree_structure(found) == optree.tree_structure(expected)
    for a, b in zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True):
        assert_array_equal(a, b, strict=True)


def test_a_process_without_mlir_runs_it_or_says_why_not(saved, layer, tmp_path):
    layer.save(foreign := tmp_path / "foreign", target="aarch64" if HOST.is_x86 else "x86-64")
    layer.save(old := tmp_path / "old")
    rewrite(old, build="00")
    command = [sys.executable, "-c", WITHOUT_MLIR, saved, foreign, old]
    environment = os.environ | {"OPWEAVE_CACHE_DIR": str(tmp_path / "empty")}
    lines = subprocess.check_output(command, text=True, env=environment).splitlines()
    row = float(np.maximum(W.sum(0) + B, 0).sum())
    assert lines[0] == str([0.0, row, 5 * row])
    assert f"not for {HOST.triple}, and the compiler cannot be imported" in lines[1]
    assert "another build of opweave" in lines[2]
    assert_array_equal(runtime.load(foreign)(X), layer(X))


def test_nests_scalars_buffers_and_dims(round_trip):
    def step(batch, scale, total, nothing):
        ops.buffer_store(total, ops.buffer_load(total) + ops.sum(batch["x"], 0)[0])
        y = batch["x"] * scale + batch[3, "k"][0][1:]
        return {"z": [y, None], "a": collections.OrderedDict(b=(ops.argmax(y),), a=())}

    types = [{"x": "f32[n, 70]", (3, "k"): ["f32[n + 1, 1]"]}, None, None, None]
    graph, total = dsl.graph(step, inputs=types), runtime.Buffer(np.zeros(70, "f4"))
    batch = {"x": X, (3, "k"): [whole(6, 1)]}
    loaded = round_trip(graph.compile(batch, 2.0, total, None))
    expected = graph(batch, 0.5, dsl.Buffer(total), None)
    found = loaded(batch, 0.5, total, None)
    assert_same(found, expected)
    assert list(found) == ["z", "a"]
    assert_array_equal(total, X.sum(0))
    with pytest.raises(ValueError, match=r"batch\[\(3, 'k'\)\]\[0\] must be f32\[n \+ 1, 1\]"):
        loaded({"x": X, (3, "k"): [whole(5, 1)]}, 0.5, total, None)


def test_named_tuples_are_matched_by_their_fields(round_trip):
    loaded = round_trip(dsl.graph(lambda p: Pair(p.low - 1, p.high)).compile(Pair(1, 2.0)))
    assert loaded(Pair(5, 7.0))._asdict() == {"low": 4, "high": 7.0}
    for other in (collections.namedtuple("Pair", "high low")(5, 7.0), (5, 7.0)):
        with pytest.raises(TypeError, match="was compiled for arguments like"):
            loaded(other)


def test_control_flow_derivatives_and_errors_at_the_users_line(round_trip):
    def f(x, at):
        y = ops.while_loop([x, 0], lambda x, i: i < 3, lambda x, i: [ops.sin(x), i + 1])[0]
        return ops.sum(ops.gather(y, at, 0))[0]

    graph = dsl.graph(dsl.value_and_grad(f), inputs=["f32[n]", "i64[k]"])
    loaded = round_trip(graph.compile())
    assert_same(loaded(B, np.array([4, 9])), graph(B, np.array([4, 9])))
    with pytest.raises(IndexError, match=rf"  test_saved.py:{f.__code__.co_firstlineno + 2}, in f"):
        loaded(B, np.array([900]))


def test_weights_of_every_kind(round_trip):
    half, kernel = whole(100, 70, dtype=ml_dtypes.bfloat16), whole(3, 3, 16, 16)
    named = {'a "weight"\n': whole(70, 70, seed=3), "unused": B, "empty": whole(0, 70)}

    def f(x, image):
        w, _, empty = (
            ops.constant_external(name, dsl.TensorType(a.dtype, a.shape))
            for name, a in named.items()
        )
        computed = x @ (w @ w), ops.conv2d(image, kernel), ops.concat([x, empty])
        return x @ ops.constant(half).T, x @ W[:, ::2], ops.where(W > 0, x[0, 0], 0), computed

    graph, image = dsl.graph(f, weights=named), whole(1, 12, 12, 16)
    assert_same(round_trip(graph.compile(X, image))(X, image), graph(X, image))


def test_a_packed_weight_is_stored_once_and_as_it_was_when_compiled(round_trip, path):
    w = whole(3, 400, 250, seed=4)
    x, expected = whole(2, 3), np.tensordot(whole(2, 3), w.transpose(0, 2, 1), 1)
    executable = dsl.graph(
        lambda x: x @ ops.reshape(ops.permute(w, [0, 2, 1]), [3, -1]) + ops.gather(B, 0, 0) * 0
    ).compile(x)
    w += 1
    assert_array_equal(round_trip(executable)(x), expected.reshape(2, -1))
    assert path.stat().st_size < 1.1 * w.nbytes


@pytest.mark.parametrize("build", ["this", "another"])
@pytest.mark.parametrize("harm", ["copied over", "truncated", "deleted"])
def test_nothing_depends_on_the_file_once_it_is_loaded(build, harm, path, tmp_path):
    def model(seed):
        w, table, square = whole(70, 900, seed=seed), whole(5, 900, seed=seed), whole(70, 70)
        graph = dsl.graph(lambda x: x @ (ops.constant(square) @ square) @ w + table)
        return graph.compile(X), X @ (square @ square) @ w + table

    (first, expected), (second, _) = model(10), model(11)
    first.save(path)
    first.export(tmp_path / "model.o")
    exported = (tmp_path / "model.o").read_bytes()
    second.save(other := tmp_path / "other")
    del first
    if build == "another":
        rewrite(path, build="00", native=None)
    loaded = runtime.load(path)
    if harm == "deleted":
        path.unlink()
    else:
        path.write_bytes(other.read_bytes() if harm == "copied over" else b"")
    assert_array_equal(loaded(X), expected)
    loaded.save(other)
    rewrite(other, build="00", native=None)
    assert_array_equal(runtime.load(other)(X), expected)
    loaded.export(tmp_path / "model.o")
    assert (tmp_path / "model.o").read_bytes() == exported


@pytest.mark.parametrize("build", ["this", "another"])
def test_a_loaded_executable_holds_one_copy_of_its_weights(build, path):
    w, table = whole(70, 30_000, seed=12), whole(5, 30_000, seed=13)
    size = w.nbytes + table.nbytes
    dsl.graph(lambda x, w=w, table=table: x @ w + table).compile(X).save(path)
    if build == "another":
        rewrite(path, build="00", native=None)
    runtime.load(path)  # Whatever a first load imports is not counted.
    gc.collect()
    tracemalloc.start()
    try:
        loaded = runtime.load(path)
        gc.collect()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    # Weights that were packed here are in memory of the runtime's own, which is not traced.
    assert held < (1.1 if build == "this" else 0.2) * size
    assert_array_equal(loaded(X), X @ w + table)


@pytest.mark.parametrize("mmap", [False, True])
def test_weights_are_aligned_and_survive_the_files_replacement(saved, layer, mmap):
    loaded = runtime.load(saved, mmap=mmap)
    for form in loaded._contents().native.forms:
        assert not form.flags.writeable and form.ctypes.data % 64 == 0
        assert is_in_file(form) == mmap
    dsl.graph(lambda x: -x).compile(X).save(saved)
    assert_array_equal(loaded(X), layer(X))
    assert_array_equal(runtime.load(saved)(X), -X)


def test_no_other_executable_depends_on_a_mapped_file(path):
    table = whole(300, 70, seed=14)
    dsl.graph(lambda x: x + table).compile(table).save(path)
    rewrite(path, build="00", native=None)
    mapped, copied = runtime.load(path, mmap=True), runtime.load(path)
    assert_array_equal(mapped(table), 2 * table)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_array_equal(copied(table), 2 * table)


def test_a_loaded_executable_can_be_saved_again(round_trip, layer, path):
    loaded = round_trip(round_trip(layer))
    assert_array_equal(loaded(X), layer(X))
    assert (loaded.kernels, repr(loaded)) == (layer.kernels, repr(layer))
    assert path.stat().st_size < 1.3 * W.nbytes


@pytest.mark.skipif(bool(targets.misfit(targets.named("x86-64-v3"))), reason="needs AVX2")
def test_code_for_an_older_cpu_runs_as_it_is_and_for_a_newer_one_is_not_run(
    layer, path, monkeypatch
):
    links, link = [], compiling.link
    layer.save(path, target="x86-64-v3")
    monkeypatch.setattr(compiling, "link", lambda *a, **k: links.append(a) or link(*a, **k))
    assert_array_equal(runtime.load(path)(X), layer(X))
    assert not links
    monkeypatch.setattr(Machine, "host", staticmethod(lambda: targets.TARGETS["x86-64-v2"]))
    assert_array_equal(runtime.load(path)(X), layer(X))
    assert links


@pytest.mark.parametrize(
    ("changes", "fits"),
    [
        ({}, True),
        ({"shared_bytes": 2**16, "units": 2, "matrix": (16, 16, 16)}, True),
        ({"features": (*TYPICAL["vulkan"].features, "more")}, True),
        ({"shared_bytes": 2**14}, False),
        ({"most_threads": 256}, False),
        ({"subgroup": 64}, False),
        ({"features": ()}, False),
        ({"cuts_loops": True}, False),
        ({"api": "cuda"}, False),
    ],
)
def test_gpu_code_fits_a_device_that_offers_as_much(changes, fits):
    target, gpu = TYPICAL["vulkan"], collections.namedtuple("Gpu", "model target")
    native = Native(None, [], HOST, b"", target, "one")
    assert bool(native.misfit(gpu("one", dataclasses.replace(target, **changes)))) != fits
    assert native.misfit(gpu("another, which may not fuse", target))


@pytest.mark.parametrize("mmap", [False, True])
def test_every_truncation_and_every_changed_byte_is_refused(saved, mmap):
    data = saved.read_bytes()
    places = [*range(64), *range(64, len(data), len(data) // 40), len(data) - 1]
    damaged = [data[:n] for n in places] + [data + b"\0"]
    damaged += [data[:n] + bytes([data[n] ^ 1]) + data[n + 1 :] for n in places]
    for contents in damaged:
        saved.write_bytes(contents)
        with pytest.raises(LoadError, match=r"truncated|corrupt|not a saved"):
            runtime.load(saved, mmap=mmap)


def test_other_files_and_devices_are_refused(saved, tmp_path):
    with pytest.raises(ValueError, match="is for cpu, so it cannot run on vulkan"):
        runtime.load(saved, "vulkan")
    with pytest.raises(FileNotFoundError):
        runtime.load(tmp_path / "absent")
    with pytest.raises(LoadError, match="not a regular file"):
        runtime.load(os.devnull, mmap=True)
    saved.write_bytes(saved.read_bytes().replace(b"OPWEAVE\1", b"OPWEAVE\2", 1))
    with pytest.raises(LoadError, match="format version 2"):
        runtime.load(saved)


def test_a_failed_save_leaves_the_old_file_whole(saved, layer, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = saved.read_bytes()
    with pytest.raises(ValueError, match="a deque cannot be saved"):
        dsl.graph(lambda x: x[0]).compile(collections.deque([X])).save(saved)
    with pytest.raises(ValueError, match="unknown target 'z80'"):
        layer.save(saved, target="z80")
    with pytest.raises(FileNotFoundError, match="absent/model"):
        layer.save(saved.parent / "absent" / "model")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left on device: .*modèle"):
        dsl.graph(lambda x: -x).compile(X).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_the_files_mode(saved, layer):
    saved.chmod(0o640)
    (link := saved.with_name("link")).symlink_to(saved)
    layer.save(link)
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
