"""Environment variables, as people write them."""

import os
import subprocess
import sys

import pytest

from opweave.cli.main import main
from opweave.errors import ArgumentError
from opweave.runtime import cache, mpi
from opweave.runtime.cpu import threads
from opweave.runtime.cpu.memory_checks import checks_memory

thread_count = threads.thread_count.__wrapped__


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CACHE_HOME", "OPWEAVE_CACHE_DIR", "OPWEAVE_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


def test_switches(monkeypatch):
    spellings = {
        True: ["1", " true", "ON\r", '"Yes"'],
        False: ["", " ", "0 ", "False", "off", "''"],
    }
    for meaning, values in spellings.items():
        for value in values:
            monkeypatch.setenv("OPWEAVE_CHECK_MEMORY", value)
            assert checks_memory() is meaning


@pytest.mark.parametrize("name", ["OPWEAVE_NUM_THREADS", "MPI_LOCALNRANKS", "PMI_RANK"])
def test_a_blank_value_is_no_value(name, monkeypatch):
    unset = thread_count(), mpi.world()
    monkeypatch.setenv(name, " ")
    monkeypatch.setattr(mpi, "_job", None)
    monkeypatch.delitem(sys.modules, "mpi4py.MPI", raising=False)
    assert (thread_count(), mpi.world()) == unset


def test_a_count_with_spaces(monkeypatch):
    monkeypatch.setenv("OPWEAVE_NUM_THREADS", " 7\n")
    assert thread_count() == 7


@pytest.mark.parametrize(
    ("name", "value", "read"),
    [
        *(("OPWEAVE_NUM_THREADS", x, thread_count) for x in ("0", "-1", "2.5", "many", "257")),
        ("OMPI_COMM_WORLD_LOCAL_SIZE", "0", thread_count),
        ("OPWEAVE_CHECK_MEMORY", "2", checks_memory),
        ("OPWEAVE_CACHE_DIR", "~nobody-at-all/cache", cache.folder),
        ("OPWEAVE_CACHE_DIR", "$NOT_SET_ANYWHERE/cache", cache.folder),
    ],
)
def test_nonsense_is_named(name, value, read, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ArgumentError, match=name) as raised:
        read()
    assert repr(value) in raised.value.message


@pytest.mark.parametrize("value", ["~/a b", " ~/a b/ ", '"~/a b"', "$HOME/a b", "${HOME}/a b"])
def test_a_folder_under_home(value, home, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", value)
    cache.cached("key", lambda: b"code")
    assert len(os.listdir(home / "a b")) == 1 and os.listdir() == ["home"]


@pytest.mark.skipif(sys.platform != "linux", reason="the default folder is Linux's")
@pytest.mark.parametrize("value", ["", "  ", "on"])
def test_the_default_folder(value, home, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", value)
    assert cache.folder() == home / ".cache" / "opweave"
    monkeypatch.setenv("XDG_CACHE_HOME", "~/elsewhere")
    assert cache.folder().is_relative_to(home)


def test_the_cache_can_be_turned_off(monkeypatch, capsys):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", "Off")
    for code in (b"first", b"second"):
        assert cache.cached("key", lambda code=code: code) == code
    assert main(["cache"]) == 1 and "turns it off" in capsys.readouterr().err
    assert not os.listdir()


def test_a_relative_folder_stays_where_the_process_started(tmp_path, monkeypatch):
    monkeypatch.setenv("OPWEAVE_CACHE_DIR", "here")
    code = "import os, opweave.runtime as r; os.chdir('/'); print(r.cache.folder())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{tmp_path}/here\n"
