"""Makes a kernel of a loop whose trips are independent, so that threads can share them out."""

from typing import Any

from opweave.lowering.codegen.builder import POINTER
from opweave.lowering.cpu.codegen.code import Code
from opweave.lowering.cpu.codegen.frame import KERNEL_INPUTS

STATUS, SIZES, ADDRESSES = range(3)  # The words of the kernel's arguments.


def emit_trips(module: Any, name: str, entry: str, sizes: int, addresses: int) -> None:
    """A task calls `entry`, with the dims and the memories that it is given and then its number."""
    code = Code(module, name, KERNEL_INPUTS, lift=False)
    (args, begin, end, _), null = code.args, code.word(0, POINTER)
    own_sizes, arguments, counter = code.stack(sizes + 1), code.stack(addresses + 1), code.stack(1)
    code.call("memcpy", own_sizes, code.field(args, SIZES, POINTER), 8 * sizes, returns=POINTER)
    code.call("memcpy", arguments, code.offset(args, ADDRESSES), 8 * addresses, returns=POINTER)
    code.set_field(arguments, addresses, counter)
    with code.loop(begin, end) as trip:
        code.store(trip, counter)
        status = code.call(entry, arguments, null, own_sizes, null, null, returns="i64")
        with code.when(status.ne(0)):
            code.compare_and_swap(code.offset(args, STATUS), 0, status)
    code.finish()
