"""What is shipped names no folder of its author, but its errors name file, line and function."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from internals import traced
from runtime.test_saved import rewrite

import opweave
from opweave import dsl, runtime
from opweave.cli.main import main
from opweave.compiler.pipeline import as_mlir
from opweave.dialect import mlir
from opweave.errors import BoundsError, CheckError
from opweave.passes.module import Module
from opweave.runtime.saved import container, private_paths

MODEL = """\
from opweave.dsl import ops
def model(x, at):
    ops.check(x[0] > 0, f'see File "{__file__}", line 3, or {__file__}:3 (x/y and /or)')
    y = ops.while_loop([x, 0], lambda x, i: i < 2, lambda x, i: [x + x[at[0]], i + 1])[0]
    return y[at] + ops.rebind(y, ["k"])
"""
TYPES = ["f32[n]", "i64[k]"]
X = np.ones(2, "f4")


@pytest.fixture
def author(tmp_path):
    (folder := tmp_path / "Ada Secret" / "sécret-project").mkdir(parents=True)
    (folder / "model.py").write_text(MODEL)
    return folder


@pytest.fixture
def graph(author):
    return dsl.graph(runpy.run_path(str(author / "model.py"))["model"], inputs=TYPES)


def assert_no_folder(*things):
    secrets = ["Secret", "cret-project", Path(opweave.__file__).parent, Path(__file__).parent]
    for thing in things:
        data = thing.encode() if isinstance(thing, str) else thing.read_bytes()
        assert [name for name in (*secrets, sys.prefix) if str(name).encode() in data] == []


def assert_errors_name_the_line(executable):
    with pytest.raises(BoundsError) as raised:
        executable(X, np.array([0, 2]))
    assert str(raised.value).splitlines()[1:2] == ["  model.py:5, in model"]
    assert "y[at]" not in str(raised.value)
    with pytest.raises(CheckError) as raised:
        executable(-X, np.array([0, 1]))
    assert raised.value.message == 'see File "model.py", line 3, or model.py:3 (x/y and /or)'


def test_files_and_text(graph, author, tmp_path, monkeypatch):
    executable = graph.compile()
    executable.save(saved := tmp_path / "saved")
    executable.save(foreign := tmp_path / "foreign", target="aarch64")
    executable.export(author / "model.o")
    assert_no_folder(saved, foreign, author / "model.o", author / "model.h", graph.draw().svg)
    assert_no_folder(*(graph.mlir(stage=s) for s in ("traced", "fused", "linalg", "target")))
    assert b"model.py:5: " in (author / "model.o").read_bytes()
    monkeypatch.chdir(author)  # Whoever loads it may have another model.py.
    assert_errors_name_the_line(runtime.load(saved))
    assert_errors_name_the_line(runtime.load(foreign))
    with pytest.raises(BoundsError) as raised:
        executable(X, np.array([0, 2]))
    assert f"{author / 'model.py'}:5, in model\n    return y[at]" in str(raised.value)


def test_a_file_that_has_folders_loses_them(graph, tmp_path):
    graph.compile().save(path := tmp_path / "old")
    text = mlir.to_text(as_mlir(Module([traced(graph)])), locations=True)
    assert "Secret" in text
    with path.open("rb") as file:
        manifest, arrays = container.read(file)
    container.write(path, manifest, [*arrays, np.frombuffer(text.encode(), np.uint8)])
    rewrite(path, build="00", ir=len(arrays))
    assert_errors_name_the_line(runtime.load(path))
    runtime.load(path).save(tmp_path / "new")
    (tmp_path / "located.mlir").write_text(text)
    for source, name in [(path, "a.o"), (tmp_path / "located.mlir", "b.o")]:
        assert main(["export", str(source), "-o", str(tmp_path / name)]) == 0
    assert_no_folder(*(tmp_path / name for name in ("new", "a.o", "b.o")))


def test_a_pytorch_model(tmp_path):
    import torch

    from opweave.frontends.pytorch import from_exported

    model = torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3))
    graph = from_exported(torch.export.export(model, (torch.tensor([1, 2]),)))
    graph.compile().save(tmp_path / "saved")
    graph.compile().export(tmp_path / "model.o")
    assert_no_folder(tmp_path / "saved", tmp_path / "model.o", graph.mlir(stage="linalg"))
    with pytest.raises(BoundsError, match=r"  sparse\.py:\d+, in 0.forward"):
        runtime.load(tmp_path / "saved")(np.array([1, 5]))


@pytest.mark.parametrize(
    ("message", "shipped"),
    [
        ("u0 >= 0  # /home/a b/net.py:7 in forward", "u0 >= 0  # net.py:7 in forward"),
        ("(/x/a.py:1, /y/z/b.py:2)", "(a.py:1, b.py:2)"),
        ('File "src/run", line 2, in f', 'File "run", line 2, in f'),
        ("n / 2 must be a/b, as in https://example.org/doc/a.py", None),
    ],
)
def test_only_folders_leave_a_message(message, shipped):
    assert private_paths.from_message(message) == (shipped or message)
