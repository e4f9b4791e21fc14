"""Collectives between two processes on this machine. rank_programs.py has what they run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import char_gpt
import numpy as np
import pytest
from effort import long

from opweave import dsl
from opweave.dsl import ops, optim
from opweave.errors import CollectiveError, DTypeError, ShapeError
from opweave.runtime.cpu import threads

PROGRAMS = Path(__file__).with_name("rank_programs.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
PAIR = dsl.World(rank=0, size=2)  # Enough to trace and lower with.


def mpiexec(*command):
    """MPICH's launcher for one machine, which like shared memory opens no network port."""
    launcher = Path(sys.executable).with_name("mpiexec.gforker")
    paths = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])
    return subprocess.run(
        [launcher, "-n", "2", sys.executable, *command],
        env=os.environ | {"UCX_TLS": "self,sm", "PYTHONPATH": paths, "MPIEXEC_TIMEOUT": "280"},
        capture_output=True,
        text=True,
        timeout=300,
    )


def test_collectives_and_their_derivatives():
    done = mpiexec(PROGRAMS, "collectives", "cpu")
    assert done.stdout.count("passed") == 2 and done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("how", "messages"),
    [
        ("index", ["BoundsError", "x[i]"]),
        ("exit", ["rank 1 gives up", "allreduce of f32[]: another rank has ended"]),
        ("caught", ["more or fewer calls fail"]),
    ],
)
def test_a_failing_rank_ends_the_job(how, messages):
    done = mpiexec(PROGRAMS, "fail", how)
    assert done.returncode != 0 and "Timeout" not in done.stderr
    assert all(message in done.stderr for message in messages), done.stderr


@long
def test_two_ranks_give_one_ranks_losses_with_dropout():
    text = "the quick brown fox jumps over the lazy dog " * 9
    sizes = {"layers": 1, "heads": 2, "width": 16, "context": 8, "batch": 4}
    settings = {"alphabet": "".join(sorted(set(text))), "lr": 0.1, "dropout": 0.2, **sizes}
    done = mpiexec(PROGRAMS, "train", json.dumps(settings), text)
    assert done.returncode == 0, done.stderr
    run = char_gpt.Run(char_gpt.Config(**settings))
    alone = [run.advance(run.config.encode(text)) for _ in range(20)]
    assert alone[-1] < alone[0] - 0.3
    np.testing.assert_allclose(json.loads(done.stdout), alone, rtol=0, atol=1e-4)


def test_the_tensor_parallel_example():
    done = mpiexec(EXAMPLES / "tensor_parallel_mlp.py")
    assert done.returncode == 0 and "over 2 ranks" in done.stdout, done.stderr


def test_alone_a_process_is_a_world_of_one_that_needs_no_mpi():
    world, x = dsl.world(), np.arange(6.0).reshape(2, 3)

    @dsl.graph
    def each(x):
        lists = [op([x], world) for op in (ops.allreduce, ops.reducescatter, ops.allgather)]
        return [*lists, ops.distributed_broadcast(x, world), [optim.mean_over_ranks(x, world)]]

    assert (world.rank, world.size) == (0, 1)
    assert all(np.array_equal(y, x) for (y,) in each(x))
    assert "mpi4py.MPI" not in sys.modules


def test_a_program_for_another_number_of_ranks_is_refused():
    with pytest.raises(CollectiveError, match="compiled for 2 ranks, but this job has 1"):
        dsl.graph(lambda x: ops.allreduce([x], PAIR))(np.ones(3))


@pytest.mark.parametrize(
    ("types", "most_bytes", "buckets"),
    [
        (["f32[3, 4]", "bf16[5]", "f32[]"], 2**20, ["18xf32"]),
        (["f32[4]", "f32[100]", "f32[4]", "f32[4]"], 32, ["8xf32", "100xf32", "4xf32"]),
        (["f32[4]", "f64[2]", "f32[n]", "f32[1]"], 2**20, ["5xf32", "2xf64", "?xf32"]),
        ([f"f32[{1 + i % 2}]" for i in range(260)], 2**20, ["192xf32", "192xf32", "6xf32"]),
    ],
)
def test_gradients_travel_in_buckets(types, most_bytes, buckets):
    graph = dsl.graph(lambda xs: optim.mean_over_ranks(xs, PAIR, most_bytes), inputs=[types])
    lines = [line for line in graph.mlir().splitlines() if "ow.collective" in line]
    assert [line.split("tensor<")[-1].rstrip(">").split(",")[0] for line in lines] == buckets


@pytest.mark.parametrize(
    ("type", "build", "error", "message"),
    [
        ("f32[3]", lambda x: ops.reducescatter([x], PAIR), ShapeError, "2 ranks do not divide"),
        ("f32[3]", lambda x: ops.shard_and_stack([x], PAIR), ShapeError, "2 shards do not divide"),
        ("bool[3]", lambda x: ops.allreduce([x], PAIR), DTypeError, "must hold numbers"),
        ("f32[3]", lambda x: ops.allgather([x, x], PAIR), ValueError, "list of one tensor"),
        ("u8[2147483648]", lambda x: ops.allgather([x], PAIR), ShapeError, "MPI's limit"),
        ("i32[3]", lambda x: optim.mean_over_ranks(x, PAIR), DTypeError, "must hold floats"),
    ],
)
def test_mistakes_are_named_while_tracing(type, build, error, message):
    with pytest.raises(error, match=message):
        dsl.graph(build, inputs=[type]).mlir()


def test_ranks_on_one_machine_share_its_cpus(monkeypatch):
    monkeypatch.delenv("OPWEAVE_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(threads, "_quota", lambda: float("inf"))
    for ranks, each in [(1, 16), (3, 5), (32, 1)]:
        monkeypatch.setenv("MPI_LOCALNRANKS", str(ranks))
        assert threads.thread_count.__wrapped__() == each
