"""What each kind of work costs one thread, in nanoseconds. `benchmarks/fit_prices.py` fits them."""

_KINDS = {
    # kind: (with AVX2, with AVX-512)
    "byte": (0.035, 0.03),  # Of the tensors.
    "task": (0.092, 0.082),
    "row": (0.11, 0.062),  # Finding where an access starts, for a run of vectors.
    "trip": (0.083, 0.022),  # Of a loop over vectors.
    "chain": (0.12, 0.15),  # The same, in a reduction or a scan.
    "wait": (0.51, 0.22),  # A trip of one register that waits for the trip before.
    "scalar": (0.018, 0.017),  # An instruction on one element.
    "vector": (0.092, 0.064),  # An instruction on a register.
    "access": (0.14, 0.19),  # A load or a store of a register.
    "masked load": (0.19, 0.11),  # What a mask adds to that.
    "masked store": (0.62, 0.46),
    "pass": (0.91, 1.2),  # Adding the sums of some rows to those of the rows before.
    "shuffle": (0.1, 0.088),
    "element": (0.36, 0.28),  # A lane that is loaded or stored alone.
    "turned": (0.29, 0.2),  # An element that is transposed.
    "fold": (0.42, 0.41),  # A step in combining the lanes of a vector.
    "jump": (0.71, 0.94),  # To another run of a tensor that is not in the cache.
    "stray": (0.51, 0.52),  # The same for one element, whose line the next row often shares.
    "term": (0.23, 0.32),  # Of a contraction, without a register tile.
    "product": (0.14, 0.16),  # A multiply-add of a register tile.
    "operand": (0.067, 0.13),  # A load of a register tile.
    "tile": (8.4, 23),  # Starting and finishing a register tile.
    "leap": (7.6, 21),  # To the next row of a large result, with too little work to hide it.
    "stride": (5.2, 5.6),  # To the next row of a panel of a large operand.
    "matrix": (6, 11),  # An instruction of the matrix unit.
    "square": (150, 89),  # Starting and finishing its square of sums.
    "strip": (3.5, 3.3),  # A row of a plane of its scalars.
    "word": (6, 3),  # The same for its vectors.
    "border": (200, 200),  # A line of its result that two threads write.
    "digit": (2.7, 3.3),  # An element, in a pass of a radix sort.
}
# By whether the CPU has AVX-512. Others are priced as AVX2 is.
PRICES = [{kind: prices[column] for kind, prices in _KINDS.items()} for column in (0, 1)]
