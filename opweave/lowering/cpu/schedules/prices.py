"""What each kind of work costs one thread, in nanoseconds. `benchmarks/fit_prices.py` fits them."""

_KINDS = {
    # kind: (with AVX2, with AVX-512)
    "byte": (0.02, 0.017),  # Of the tensors.
    "task": (0.3, 0.3),
    "row": (0.3, 0.085),  # Finding where an access starts, for a run of vectors.
    "trip": (0.2, 0.037),  # Of a loop over vectors.
    "chain": (0.2, 0.11),  # The same, in a reduction or a scan.
    "wait": (0.6, 0.27),  # A trip of one register that waits for the trip before.
    "scalar": (0.04, 0.04),  # An instruction on one element.
    "vector": (0.12, 0.12),  # An instruction on a register.
    "access": (0.2, 0.12),  # A load or a store of a register.
    "masked load": (0.2, 0.14),  # What a mask adds to that.
    "masked store": (0.6, 0.4),
    "pass": (2, 2),  # Adding the sums of some rows to those of the rows before.
    "shuffle": (0.2, 0.13),
    "element": (0.4, 0.25),  # A lane that is loaded or stored alone.
    "turned": (0.2, 0.19),  # An element that is transposed.
    "fold": (0.5, 0.45),  # A step in combining the lanes of a vector.
    "jump": (2, 2),  # To another run of a tensor that is not in the cache.
    "stray": (0.2, 0.27),  # The same for one element, whose line the next row often shares.
    "product": (0.15, 0.14),  # A multiply-add of a register tile.
    "operand": (0.02, 0.11),  # A load of a register tile.
    "tile": (8, 28),  # Starting and finishing a register tile.
    "matrix": (6, 6),  # An instruction of the matrix unit.
    "square": (150, 150),  # Starting and finishing its square of sums.
    "strip": (3.5, 3.5),  # A row of a plane of its scalars.
    "word": (6, 6),  # The same for its vectors.
    "digit": (1.5, 2.5),  # An element, in a pass of a radix sort.
}
# By whether the CPU has AVX-512. Others are priced as AVX2 is.
PRICES = [{kind: prices[column] for kind, prices in _KINDS.items()} for column in (0, 1)]
