"""The disk cache of compiled code."""

import os
import subprocess
import sys

import numpy as np
import pytest

from opweave import dsl
from opweave.cli.main import main
from opweave.dsl import ops
from opweave.errors import BoundsError
from opweave.lowering.cpu.backend import CpuBackend
from opweave.runtime import cache

PROGRAM = """
import sys
import numpy as np
from opweave import dsl

w = np.arange(2000, dtype=np.float32).reshape(40, 50) % 7 * float(sys.argv[1])
print(dsl.graph(lambda x: x @ w)(np.ones(40, np.float32))[0], "opweave.lowering.cpu" in sys.modules)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def start(scale):
    command = [sys.executable, "-c", PROGRAM, str(scale)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def test_processes_fill_it_at_once_and_a_later_one_compiles_nothing(folder):
    assert [p.communicate()[0].split()[0] for p in [start(1), start(1)]] == ["115.0"] * 2
    assert not list(folder.glob("unfinished*"))
    # Other values of the weights need no other code.
    assert start(2).communicate()[0].split() == ["230.0", "False"]


def test_the_key_and_the_compiler_each_choose_the_entry(monkeypatch):
    assert cache.cached("a", lambda: b"first") == b"first"
    assert cache.cached("a", lambda: b"again") == b"first"
    assert cache.cached("b", lambda: b"key") == b"key"
    monkeypatch.setattr(cache, "compiler_version", lambda: b"next")
    assert cache.cached("a", lambda: b"compiler") == b"compiler"


def test_constants_that_differ_in_one_bit_are_different_entries():
    for dtype in (np.float32, np.float64):
        for value in (dtype(0.1), np.nextafter(dtype(0.1), dtype(1)), dtype(0.0), dtype(-0.0)):
            found = dsl.graph(lambda x, value=value: x * value)(np.ones((), dtype))
            assert np.asarray(found).tobytes() == value.tobytes()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "truncated", "flipped"],
)
def test_a_corrupt_entry_is_rebuilt(folder, damage):
    def increment(x):
        return x + 1

    dsl.graph(lambda: 0)()
    before = set(folder.iterdir())
    dsl.graph(increment)(1)
    damaged = {entry: damage(entry.read_bytes()) for entry in set(folder.iterdir()) - before}
    assert len(damaged) == 2  # The program and its kernel.
    for entry, data in damaged.items():
        entry.write_bytes(data)
    assert dsl.graph(increment)(1).item() == 2
    assert all(entry.read_bytes() != data for entry, data in damaged.items())


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    folder.mkdir(mode=0o500)
    assert dsl.graph(lambda x: x + 2)(1).item() == 3


def test_a_file_in_the_folders_place_only_costs_time(folder):
    folder.write_text("mine")
    assert dsl.graph(lambda x: x + 3)(1).item() == 4
    assert folder.read_text() == "mine"


def test_the_least_recently_used_entries_go_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for key in "abc":
        cache.cached(key, lambda: bytes(1000))
    (folder / "notes.txt").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    cache.cached("a", lambda: b"")
    for key in "de":
        cache.cached(key, lambda: bytes(1000))
    assert len(list(folder.iterdir())) == 4
    assert [len(cache.cached(key, lambda: b"")) for key in "adebc"] == [1000] * 3 + [0] * 2


def test_the_command_shows_it_and_clears_only_its_entries(folder, capsys):
    def shown(*arguments):
        assert main(["cache", *arguments]) == 0
        return capsys.readouterr().out

    assert "entries  0\n" in shown("clear") and not folder.exists()
    for key in "ab":
        cache.cached(key, lambda: bytes(2**20))
    (mine := folder / "model.opweave").write_bytes(b"a saved executable")
    assert shown("dir") == f"{folder}\n"
    assert shown() == f"folder   {folder}\nentries  2\nsize     2.0 MiB of 512 MiB\n"
    assert "entries  0\n" in shown("clear")
    assert list(folder.iterdir()) == [mine]


@pytest.fixture
def emitted(monkeypatch):
    """The kernels for which code is made."""
    kernels, emit = [], CpuBackend.emit
    monkeypatch.setattr(CpuBackend, "emit", lambda *args: kernels.append(args[3]) or emit(*args))
    return kernels


def defined(source, line):
    namespace = {"ops": ops}
    exec(compile("\n" * line + source, "model.py", "exec"), namespace)
    return dsl.graph(namespace["f"])


def test_a_function_that_moves_compiles_nothing_and_reports_its_new_line(emitted, folder):
    source, x = "def f(x, at):\n  return ops.gather(ops.cumsum(x), at, 0)", np.ones(3)
    assert defined(source, 0)(x, np.array([2])).tolist() == [3]
    before, emitted[:] = set(folder.iterdir()), []
    with pytest.raises(BoundsError, match=r"model\.py:12"):
        defined(source, 10)(x, np.array([3]))
    assert not emitted and set(folder.iterdir()) == before


def test_a_new_signature_or_an_edit_compiles_only_the_kernels_that_changed(emitted):
    source, x = "def f(x, y):\n  return ops.softmax(x), ops.cumsum(y)", np.ones((2, 3))
    defined(source, 0)(x, x)
    assert len(emitted) == 2
    assert defined(source, 0)(x, x.T)[1].tolist() == [[1, 2]] * 3
    assert len(emitted) == 3
    assert defined(source.replace("softmax", "negate"), 0)(x, x.T)[0].tolist() == [[-1] * 3] * 2
    assert len(emitted) == 4
