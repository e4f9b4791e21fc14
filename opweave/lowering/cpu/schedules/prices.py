"""What each kind of work costs one thread, in nanoseconds. `benchmarks/fit_prices.py` fits them."""

_KINDS = {
    # kind: (with AVX2, with AVX-512)
    "byte": (0.03, 0.026),  # Of the tensors.
    "task": (0.13, 0.12),
    "row": (0.13, 0.069),  # Finding where an access starts, for a run of vectors.
    "trip": (0.11, 0.026),  # Of a loop over vectors.
    "chain": (0.14, 0.16),  # The same, in a reduction or a scan.
    "wait": (0.59, 0.25),  # A trip of one register that waits for the trip before.
    "scalar": (0.023, 0.022),  # An instruction on one element.
    "vector": (0.1, 0.079),  # An instruction on a register.
    "access": (0.16, 0.18),  # A load or a store of a register.
    "masked load": (0.19, 0.11),  # What a mask adds to that.
    "masked store": (0.66, 0.48),
    "pass": (1.1, 1.4),  # Adding the sums of some rows to those of the rows before.
    "shuffle": (0.12, 0.071),
    "element": (0.36, 0.26),  # A lane that is loaded or stored alone.
    "turned": (0.27, 0.2),  # An element that is transposed.
    "fold": (0.42, 0.4),  # A step in combining the lanes of a vector.
    "jump": (0.94, 1.1),  # To another run of a tensor that is not in the cache.
    "stray": (0.41, 0.44),  # The same for one element, whose line the next row often shares.
    "product": (0.14, 0.16),  # A multiply-add of a register tile.
    "operand": (0.057, 0.13),  # A load of a register tile.
    "tile": (9.5, 28),  # Starting and finishing a register tile.
    "leap": (20, 40),  # To the next row of a large result, with too little work to hide it.
    "matrix": (6, 7.8),  # An instruction of the matrix unit.
    "square": (1.5e2, 1.4e2),  # Starting and finishing its square of sums.
    "strip": (3.5, 4.3),  # A row of a plane of its scalars.
    "word": (6, 4.1),  # The same for its vectors.
    "digit": (2.3, 3.1),  # An element, in a pass of a radix sort.
}
# By whether the CPU has AVX-512. Others are priced as AVX2 is.
PRICES = [{kind: prices[column] for kind, prices in _KINDS.items()} for column in (0, 1)]
