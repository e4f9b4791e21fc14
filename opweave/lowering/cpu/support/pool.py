"""The thread pool: workers that spin for a while, then sleep.

A loop's tasks are cut into chunks, and each thread has a run of them, so that it meets the same
data from one kernel to the next. A thread that is done takes from the others. The caller works
too and waits only for chunks that were claimed, so a sleeping worker cannot hold a loop up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg, Word
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.support.allocator import RESERVE, is_null
from opweave.runtime.abi import LINE_WORDS, MOST_THREADS, OUT_OF_MEMORY, POOL_WORDS, Pool, Worker
from opweave.runtime.cpu.machine import Machine
from opweave.runtime.cpu.threads import SPINS

RUN = "opweave_run"
PARALLEL_WORK = 6000  # Less than this takes about as long as waking the other threads.
WHOLE_TRIPS = -1  # As the work: the tasks launch kernels, which can use the threads instead.
CHUNKS = 16  # For each thread.
# Between two threads' scratch. A CPU that reads far ahead would take lines that another writes.
SCRATCH_GAP = 2**16
# A lock, in words: whether it is open, and room for any C library's mutex and condition.
_MUTEX, _CONDITION, _LOCK_WORDS = 2, 18, 34


def _state(code: Code) -> Reg:
    return code.global_data("opweave_pool", bytes(8 * POOL_WORDS), constant=False)


def _of_worker(code: Code, thread: Word, field: Worker) -> Reg:
    return code.offset(_state(code), thread * LINE_WORDS + (Pool.WORKERS + field))


def _pause(code: Code, machine: Machine) -> None:
    if machine.is_x86:
        code.intrinsic("llvm.x86.sse2.pause")
    else:  # Arm's `yield` takes no time, so a spin would end before the next kernel comes.
        code.intrinsic("llvm.aarch64.isb", code.word(15, "i32"))


def _emit_drain(module: Any) -> None:
    """Runs chunks until none is left. The job is read only after a claim, when it cannot change."""
    code = Code(module, "opweave_drain", ["i64"])
    (me,), pool = code.args, _state(code)
    threads, done = code.field(pool, Pool.THREADS), code.variable(0)
    with code.loop(0, threads) as turn:
        owner = (me + turn) % threads
        counter, left = _of_worker(code, owner, Worker.UNCLAIMED), code.variable(0)

        def any_left() -> Reg:
            left.set(code.atomic_load(counter))
            return left.get() > 0

        with (
            code.repeat_while(any_left),
            code.when(code.compare_and_swap(counter, left.get(), left.get() - 1)),
        ):
            share, tasks = code.field(pool, Pool.SHARE), code.field(pool, Pool.TASKS)
            chunk = (owner + 1) * share - left.get()
            begin, end = ((chunk + i) * tasks // (share * threads) for i in (0, 1))
            scratch = code.offset(
                code.field(pool, Pool.SCRATCH, POINTER),
                me * code.field(pool, Pool.SCRATCH_BYTES),
                "i8",
            )
            with code.when(begin < end):
                code.call(
                    code.field(pool, Pool.KERNEL, POINTER),
                    code.field(pool, Pool.ARGS, POINTER),
                    begin,
                    end,
                    scratch,
                )
            done.set(done.get() + 1)
    with code.when(done.get() > 0):
        code.atomic("add", code.offset(pool, Pool.FINISHED), done.get())
    code.finish()


def _emit_worker(module: Any, machine: Machine) -> None:
    code = Code(module, "opweave_worker", ["i64"])
    (me,), pool = code.args, _state(code)
    mine, asleep = (_of_worker(code, me, field) for field in (Worker.UNCLAIMED, Worker.ASLEEP))
    with code.repeat_while(lambda: code.word(1, "i1")):
        budget = code.variable(code.field(pool, Pool.SPINS))
        with code.repeat_while(lambda: code.atomic_load(mine).eq(0) & (budget.get() > 0)):
            _pause(code, machine)
            budget.set(budget.get() - 1)
        with code.when(budget.get() <= 0):
            # Raise the flag, then look again. Whoever lowers it decides: the caller by releasing
            # the lock, or this thread by not waiting for it.
            code.atomic("swap", asleep, 1)
            waits = code.variable(1, "i1")
            with code.when(code.atomic_load(mine) > 0):
                waits.set(code.atomic("swap", asleep, 0).eq(0))
            with code.when(waits.get()):
                lock = code.load(_of_worker(code, me, Worker.LOCK), POINTER)
                code.call(
                    code.field(pool, Pool.ACQUIRE, POINTER),
                    lock,
                    code.word(1, "i32"),
                    returns="i32",
                )
        code.call("opweave_drain", me)
    code.finish()


def _emit_member(module: Any) -> None:
    """What each thread of an OpenMP team runs."""
    code = Code(module, "opweave_member", [POINTER])
    me = code.call(code.field(_state(code), Pool.TEAM_MEMBER, POINTER), returns="i32")
    code.call("opweave_drain", me.to("i64", "arith.extsi"))
    code.finish()


def _emit_run(module: Any, machine: Machine) -> None:
    """`i64 run(kernel, args, tasks, work, void **scratch, scratch_bytes)`."""
    code = Code(module, RUN, [POINTER, POINTER, "i64", "i64", POINTER, "i64"], "i64")
    (kernel, args, tasks, work, block, scratch_bytes), pool = code.args, _state(code)
    threads, busy = code.field(pool, Pool.THREADS), code.offset(pool, Pool.BUSY)
    is_enough = (work >= PARALLEL_WORK) | (work.eq(WHOLE_TRIPS) & (tasks * 2 > threads))
    wanted = (threads > 1) & (tasks > 1) & is_enough
    status = code.variable(0)
    pitch = scratch_bytes + SCRATCH_GAP
    with code.when((scratch_bytes > 0) & (tasks > 0)):
        needed = scratch_bytes + pitch * code.select(wanted, threads - 1, 0)
        status.set(code.select(code.call(RESERVE, block, needed, returns="i1"), 0, OUT_OF_MEMORY))
    with code.when(status.get().eq(0) & (tasks > 0)):
        scratch, shared = code.load(block, POINTER), code.variable(0, "i1")
        # A loop that finds the pool busy runs on its own thread.
        with code.when(wanted), code.when(code.atomic_load(busy).eq(0)):
            shared.set(code.atomic("swap", busy, 1).eq(0))
        with code.when(shared.get()) as otherwise:
            share = code.minimum((tasks + threads - 1) // threads, CHUNKS)
            job = (kernel, args, tasks, share, scratch, pitch)
            for field, value in enumerate(job, Pool.KERNEL):
                code.set_field(pool, field, value)
            code.set_field(pool, Pool.FINISHED, 0)
            team = code.field(pool, Pool.TEAM_SIZE)
            with code.when(team > 0) as alone:
                _run_on_team(code, share, threads, team)
            with alone():
                _run_on_workers(code, share, threads)
            _join(code, machine, share * threads)
            code.atomic("swap", busy, 0)
        with otherwise():
            code.call(kernel, args, 0, tasks, scratch)
    code.finish(status.get())


def _run_on_team(code: Code, share: Reg, threads: Reg, team: Reg) -> None:
    """Our own workers are not woken. The members take all the chunks, however few they are."""
    with code.loop(0, threads) as thread:
        code.atomic("swap", _of_worker(code, thread, Worker.UNCLAIMED), share)
    member, null = code.function_address("opweave_member", [POINTER]), code.word(0, POINTER)
    start = code.field(_state(code), Pool.START_TEAM, POINTER)
    code.call(start, member, null, team.to("i32", "arith.trunci"), code.word(0, "i32"))


def _run_on_workers(code: Code, share: Reg, threads: Reg) -> None:
    pool = _state(code)
    with code.loop(0, threads) as turn:
        thread = threads - 1 - turn
        code.atomic("swap", _of_worker(code, thread, Worker.UNCLAIMED), share)
        asleep = _of_worker(code, thread, Worker.ASLEEP)
        with (
            code.when(code.atomic_load(asleep).ne(0)),
            code.when(code.atomic("swap", asleep, 0).ne(0)),
        ):
            code.call(
                code.field(pool, Pool.RELEASE, POINTER),
                code.load(_of_worker(code, thread, Worker.LOCK), POINTER),
            )
    code.call("opweave_drain", 0)


def _join(code: Code, machine: Machine, chunks: Reg) -> None:
    pool = _state(code)
    budget = code.variable(code.field(pool, Pool.SPINS))
    with code.repeat_while(lambda: code.atomic_load(code.offset(pool, Pool.FINISHED)) < chunks):
        _pause(code, machine)
        budget.set(budget.get() - 1)
        with code.when(budget.get() < 0):  # The thread that we wait for may need this core.
            code.call("sched_yield", returns="i32")


@contextmanager
def _on_lock(module: Any, name: str) -> Iterator[tuple[Code, Reg]]:
    """A function that runs the block while it holds the mutex of its argument."""
    code = Code(module, name, [POINTER], "i32")
    mutex = code.offset(code.args[0], _MUTEX)
    code.call("pthread_mutex_lock", mutex, returns="i32")
    yield code, code.args[0]
    code.finish(code.call("pthread_mutex_unlock", mutex, returns="i32"))


def emit_locks(module: Any) -> None:
    """What a program without Python has in place of its locks. macOS has no `sem_init`."""
    with _on_lock(module, "opweave_wait") as (code, lock):
        with code.repeat_while(lambda: code.field(lock, 0).eq(0)):
            parts = (code.offset(lock, word) for word in (_CONDITION, _MUTEX))
            code.call("pthread_cond_wait", *parts, returns="i32")
        code.set_field(lock, 0, 0)
    with _on_lock(module, "opweave_post") as (code, lock):
        code.set_field(lock, 0, 1)
        code.call("pthread_cond_signal", code.offset(lock, _CONDITION), returns="i32")


def emit_start(module: Any, name: str) -> None:
    """`int start(int count)`: what `threads.start_workers` does, for a program without Python."""
    code = Code(module, name, ["i32"], "i32", lift=False)
    pool, wanted = _state(code), code.minimum(code.args[0].to("i64", "arith.extsi"), MOST_THREADS)
    null = code.word(0, POINTER)
    with code.when(code.field(pool, Pool.THREADS).eq(0)):
        code.set_field(pool, Pool.THREADS, 1)
        code.set_field(pool, Pool.SPINS, SPINS)
        for field, function in ((Pool.ACQUIRE, "opweave_wait"), (Pool.RELEASE, "opweave_post")):
            code.set_field(pool, field, code.function_address(function, [POINTER], "i32"))
        worker = code.function_address("opweave_worker", ["i64"])
        with code.loop(1, wanted) as thread, code.when(code.field(pool, Pool.THREADS).eq(thread)):
            lock = code.call("calloc", _LOCK_WORDS, 8, returns=POINTER)
            code.store(lock, _of_worker(code, thread, Worker.LOCK))
            with code.when(~is_null(lock)):
                for kind, word in (("mutex", _MUTEX), ("cond", _CONDITION)):
                    code.call(f"pthread_{kind}_init", code.offset(lock, word), null, returns="i32")
                error = code.call(
                    "pthread_create", code.stack(1), null, worker, thread, returns="i32"
                )
                code.set_field(pool, Pool.THREADS, code.select(error.eq(0), thread + 1, thread))
    code.finish(code.field(pool, Pool.THREADS).to("i32", "arith.trunci"))


def emit_pool(module: Any, machine: Machine) -> None:
    _emit_drain(module)
    _emit_worker(module, machine)
    _emit_member(module)
    _emit_run(module, machine)
