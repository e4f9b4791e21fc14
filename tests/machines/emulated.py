"""Runs saved executables in a Python for aarch64, under qemu-user. As a script, it is that side."""

import contextlib
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from opweave import runtime
from opweave.runtime.cpu.machine import Machine

PROJECT = Path(__file__).parents[2]
ROOT = PROJECT / ".venv" / "arm"
# A CPU that has no more than each target, so that any further instruction traps.
CPUS = {"aarch64": "cortex-a53", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max,sve=off"}


def is_installed():
    return bool(shutil.which("qemu-aarch64")) and (ROOT / "site").is_dir()


def command(target):
    return ["qemu-aarch64", "-L", ROOT, "-cpu", CPUS[target]]


class Arm:
    def __init__(self, target, folder):
        self.target, self.file = target, folder / "saved"
        settings = {"PYTHONPATH": f"{ROOT}/site:{PROJECT}", "OPWEAVE_NUM_THREADS": "3"}
        self.process = subprocess.Popen(
            [*command(target), ROOT / "usr/bin/python3", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | settings,
        )
        self.machine = pickle.load(self.process.stdout)

    def run(self, graph, *args):
        """The results, and then the contents of each buffer."""
        graph.compile(*args).save(self.file, self.target)
        given = [(np.asarray(x), isinstance(x, runtime.Buffer)) for x in args]
        pickle.dump((str(self.file), given), self.process.stdin)
        self.process.stdin.flush()
        if isinstance(answer := pickle.load(self.process.stdout), str):
            raise AssertionError(answer)
        return answer


def serve(requests, answers):
    pickle.dump(Machine.host(), answers)
    while answers.flush() is None:
        path, given = pickle.load(requests)
        args = [runtime.Buffer(x) if is_buffer else x for x, is_buffer in given]
        try:
            found = runtime.load(path)(*args)
            found = [*found] if isinstance(found, tuple | list) else [found]
            answer = [*map(np.array, found + [x for x in args if isinstance(x, runtime.Buffer)])]
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        pickle.dump(answer, answers)


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # A graph may print.
        serve(sys.stdin.buffer, answers)
