"""Compiles for GPUs that are not here, and checks the result with their makers' tools."""

import os
import re
import subprocess

from internals import compiled_for

from opweave.runtime.gpu.target import TYPICAL


def phases(module, target):
    """Those of a module's kernels, for a target or its name."""
    program = compiled_for(TYPICAL.get(target, target), module)
    return [phase for kernel in program.gpu_kernels for phase in kernel.phases]


def images(module, target):
    """The code of each phase."""
    return [phase.image for phase in phases(module, target)]


def assemble(ptxas, entries, effort=3):
    """What ptxas says of some PTX for one architecture. They go as one file, which is quicker."""
    head, _, _ = (texts := [entry.decode() for entry in dict.fromkeys(entries)])[0].partition(
        ".address_size 64"
    )
    bodies = "".join(text.partition(".address_size 64")[2] for text in texts)
    architecture = re.search(r"^\.target (\w+)", head, re.MULTILINE)[1]
    command = [ptxas, f"-arch={architecture}", f"-O{effort}", "--verbose", "-o", os.devnull, "-"]
    source = f"{head}.address_size 64{bodies}"
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ".extern .func" not in source, "a kernel calls a library function"
    return done.stderr


def validate(spirv_val, image):
    command = [spirv_val, "--target-env", "vulkan1.2", "-"]
    done = subprocess.run(command, input=image, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
