"""Runs each file of tests/lit. To run one by hand: `lit -v tests/lit/fuse.mlir`."""

import subprocess
import sys
from pathlib import Path

import pytest

FILES = sorted(Path(__file__).with_name("lit").glob("*.mlir"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_lit(path, tmp_path):
    lit = [sys.executable, "-c", "from lit.main import main; main()"]
    done = subprocess.run(
        [*lit, "-v", "-j1", f"--param=output={tmp_path}", path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASS: opweave" in done.stdout
