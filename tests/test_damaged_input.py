"""Seeded mutations of type strings, IR and saved executables: a diagnostic, never a crash."""

import collections
import json
import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
import xxhash
from effort import LONG
from mutations import mutated_json, mutated_text

from opweave import dims, dsl, runtime
from opweave.cli.opt_tool import driver
from opweave.dsl import TensorType, ops
from opweave.errors import OpweaveError
from opweave.runtime.saved import container

TESTS = Path(__file__).parent
SCALE = 40 if LONG else 1


def seeded(count):
    """A generator for each trial. A failure shows the last seed that was printed."""
    for seed in range(count * SCALE):
        print(f"\rseed {seed}", end="")
        yield random.Random(seed)


def expression(rng, depth):
    if depth == 0:
        return rng.choice(["n", "größe", "max", "0", "1", "2", "7", "(-3)"])
    form = rng.choice(["({} + {})", "({}-{})", "{} * {}", "({} // ({}*0 + 3))", "max({}, {})"])
    return form.format(*(expression(rng, rng.randrange(depth)) for _ in range(2)))


def test_a_dim_expression_means_what_it_does_in_python():
    for rng in seeded(500):
        text = expression(rng, 4)
        values = {name: rng.randrange(20) for name in ("n", "größe", "max")}
        expected = eval(text.replace("max(", "larger("), values | {"larger": max})
        assert dims.bind(dims.as_size(text), values) == expected, text


def test_a_type_string_is_refused_or_read_back_from_its_spelling():
    outcomes = collections.Counter()
    for rng in seeded(1500):
        sizes = ", ".join(expression(rng, rng.randrange(3)) for _ in range(rng.randrange(4)))
        try:
            found = TensorType.parse(mutated_text(rng, f"f32[{sizes}]"))
        except OpweaveError:
            outcomes["refused"] += 1
            continue
        assert TensorType.parse(str(found)) == found == TensorType.from_mlir(found.to_mlir())
        outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 200


def corpus():
    paths = [*sorted(TESTS.glob("lit/*.mlir")), TESTS / "fixtures/version1.mlir"]
    parts = [part for path in paths for part in path.read_text("utf-8").split("// -----")]
    return [re.sub(r"(?m)^\s*//.*\n", "", part) for part in parts]


@pytest.mark.parametrize("passes", ["--canonicalize --fuse --lower", "--autodiff --lower"])
def test_opt_tool_places_each_fault_of_mutated_ir(passes, tmp_path, capsys):
    """It runs in this process, where a crash is not turned into a diagnostic."""
    texts, path, statuses = corpus(), tmp_path / "in.mlir", set()
    for rng in seeded(150):
        path.write_text(text := mutated_text(rng, rng.choice(texts)), "utf-8")
        status = driver.run([str(path), *passes.split(), "-o", os.devnull])
        errors = capsys.readouterr().err
        assert status == bool(re.search(r":\d+(:\d+)?: error: ", errors)), text
        assert not re.search("failed with|left invalid IR", errors), text
        statuses.add(status)
    assert statuses == {0, 1}


def resealed(data, manifest):
    """The file with another manifest, under a checksum that is right."""
    start = container.HEADER.size + 8
    arrays = data[(start + int.from_bytes(data[start - 8 : start], "little")) // 64 * 64 + 64 :]
    text = json.dumps(manifest).encode()
    rest = len(text).to_bytes(8, "little") + text + bytes(64 - (start + len(text)) % 64) + arrays
    fields = container.HEADER.size + len(rest), xxhash.xxh3_128_digest(rest)
    return container.HEADER.pack(container.MAGIC, container.VERSION, *fields) + rest


@pytest.mark.parametrize("build", ["this", "another"])
def test_a_saved_executable_with_a_wrong_manifest_is_refused_or_loads(build, tmp_path):
    w, x, path = (
        np.float32(np.arange(70 * 90).reshape(70, 90) % 7),
        np.ones((3, 70), "f4"),
        tmp_path / "f",
    )
    graph = dsl.graph(
        lambda a, k: {"y": [ops.relu(a["x"] @ w) * k]}, inputs=[{"x": "f32[n, 70]"}, None]
    )
    graph.compile({"x": x}, 2).save(path)
    with path.open("rb") as file:
        data, (manifest, _) = path.read_bytes(), container.read(file)
    if build == "another":
        manifest |= {"build": "00", "native": None}
    outcomes = collections.Counter()
    for rng in seeded(200):
        path.write_bytes(resealed(data, mutated_json(rng, manifest)))
        try:
            loaded = runtime.load(path)
            if build == "another":  # Native code is a program, which trusts its own tables.
                loaded({"x": x}, 2)
            outcomes["loaded"] += 1
        except OpweaveError:
            outcomes["refused"] += 1
    assert min(outcomes["loaded"], outcomes["refused"]) > 10


@pytest.mark.parametrize(
    ("stage", "old", "new", "message"),
    [
        ("traced", '"ow.add"', '"ow.kernel_scatter"', "it takes 3 tensors"),
        ("traced", "array<i64", "array<ui8", "of a kind that no ow op takes"),
        ("linalg", '"parallel"', '"\\FF"', "not UTF-8"),
    ],
)
def test_what_the_mutations_found(stage, old, new, message, tmp_path, capsys):
    graph = dsl.graph(lambda x: ((y := ops.permute(x, [1, 0]) + 1), y * y), inputs=["f32[2, 3]"])
    (path := tmp_path / "in.mlir").write_text(graph.mlir(stage=stage).replace(old, new))
    assert driver.run([str(path), "--lower"]) == 1
    assert re.search(f"error: .*({message})", errors := capsys.readouterr().err)
    assert "failed with" not in errors
