"""Compiles shaders with AMD's Vulkan driver in Mesa, for a GPU that is not here.

The driver reads the family from its environment, so this file runs as a process of its own.
"""

import ctypes
import os
import pickle
import subprocess
import sys


class NullDevice:
    """`target` is None if the driver is missing, or does not know the family."""

    def __init__(self, family, log):
        self.log = log
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log.open("wb"),
            env=os.environ | {"RADV_FORCE_FAMILY": family, "MESA_SHADER_CACHE_DISABLE": "true"},
        )
        self.target = pickle.load(self.process.stdout) if self.process.stdout.peek() else None

    def compile(self, phases):
        """How many pipelines it made."""
        pickle.dump(phases, self.process.stdin)
        self.process.stdin.flush()
        is_alive, said = self.process.stdout.peek(), self.log.read_text()
        assert is_alive and "Validation " not in said, said
        return pickle.load(self.process.stdout)


def serve(requests, answers):
    from opweave.runtime.gpu import vulkan, vulkan_features

    instance, found = vulkan._instance()
    physical = next(
        x for x in found if "RADV" in vulkan.vk.vkGetPhysicalDeviceProperties(x).deviceName
    )
    device, target, _, subgroups = vulkan_features.create_device(instance, physical, 0)
    pipelines = vulkan.Pipelines(device, subgroups)
    pickle.dump(target, answers)
    while answers.flush() is None and requests.peek():
        made = [*map(pipelines.compile, pickle.load(requests))]
        ctypes.CDLL(None).fflush(None)  # The validation layer prints its complaints.
        pickle.dump(len(made), answers)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    serve(sys.stdin.buffer, answers)
