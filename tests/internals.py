"""A graph as the compiler sees it, for tests that look at more than its values."""

from opweave.compiler import compiling
from opweave.compiler.backends import backend_for
from opweave.lowering.plan.planner import plan_module


def traced(graph, *args):
    return graph._trace_examples(args, {})[0]


def launches(graph, *args):
    """The module of launches and kernels."""
    return compiling.lowered(traced(graph, *args), "linalg")


def plan_of(graph, *args):
    return plan_module(launches(graph, *args))[0]


def compiled_for(machine, module):
    """The program for a CPU or a GPU that need not be here."""
    return backend_for(machine).compile(module)
