"""The support function that runs a collective on MPI.

The ranks first compare signatures. That costs one small message, and turns what would be a hang
or a wrong sum into an error on every rank.
"""

from typing import Any

from opweave.lowering.codegen.builder import POINTER, Reg, Word
from opweave.lowering.cpu.codegen.code import Code
from opweave.runtime.abi import COLLECTIVES, RANK_ENDED, RANKS_DIFFER, Mpi

COLLECTIVE = "opweave_collective"


def emit_collective(module: Any) -> None:
    code = Code(module, COLLECTIVE, [*["i64"] * 5, POINTER, POINTER], "i64")
    kind, element, count, size, signature, source, target = code.args
    table = code.global_data("opweave_mpi", bytes(8 * len(Mpi)), constant=False)

    # Handles are ints in some libraries and pointers in others. A word passes for either.
    def mpi(function: Mpi, *args: Word) -> None:
        handle = code.field(table, Mpi.COMMUNICATOR)
        code.call(code.field(table, function, POINTER), *args, handle, returns="i32")

    def word(field: Word) -> Reg:
        return code.field(table, field)

    mine, agreed = code.stack(3), code.stack(3)
    # The largest of x and the largest of 2**62 - x add up to 2**62 only if every x is the same.
    signature = (signature + word(Mpi.FAILED_CALLS) * 2**40) & (2**62 - 1)
    code.set_field(mine, 0, signature)
    code.set_field(mine, 1, 2**62 - signature)
    code.set_field(mine, 2, 0)  # A rank that is ending says 1 here, and 0 twice above.
    mpi(Mpi.ALLREDUCE, mine, agreed, 3, word(Mpi.U64), word(Mpi.MAX))
    are_alike = (code.field(agreed, 0) + code.field(agreed, 1)).eq(2**62)
    status = code.select(
        code.field(agreed, 2).eq(0), code.select(are_alike, 0, RANKS_DIFFER), RANK_ENDED
    )

    def when(name: str) -> Any:
        return code.when(kind.eq(COLLECTIVES.index(name)))

    with code.when(status.eq(0) & (count > 0)):
        datatype, add = word(element), word(Mpi.SUM)
        with when("allreduce"):
            mpi(Mpi.ALLREDUCE, source, target, count, datatype, add)
        with when("allgather"):
            mpi(Mpi.ALLGATHER, source, count, datatype, target, count, datatype)
        with when("reducescatter"):
            mpi(Mpi.REDUCE_SCATTER, source, target, count, datatype, add)
        with when("broadcast"):
            code.call("memcpy", target, source, size, returns=POINTER)
            mpi(Mpi.BROADCAST, target, count, datatype, 0)
        with when("reduce"):
            code.call("memset", target, code.word(0, "i32"), size, returns=POINTER)
            mpi(Mpi.REDUCE, source, target, count, datatype, add, 0)
    code.finish(status)
