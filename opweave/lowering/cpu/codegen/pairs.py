"""A stable sort of pairs of i64s in scratch memory: a key, and the position that it came from."""

from opweave.dims import Size
from opweave.lowering.codegen.builder import Reg, Word
from opweave.lowering.cpu.codegen.frame import Frame

HIGHEST = 2**63 - 1
MOST_RANKED = 96  # Up to so many, it is quickest to compare each key with all the others.
WIDEST_DIGIT = 11  # In bits. Its counts, and the lines that they point to, stay in the cache.


class Pairs:
    def __init__(self, frame: Frame, most: Size) -> None:
        self.frame, self.code, self.width = frame, frame.code, frame.machine.lanes
        self.memory, self.spare = (frame.scratch(2 * (most + self.width), "i64") for _ in range(2))
        self.counts = frame.scratch(2**WIDEST_DIGIT, "i64")

    def set(self, number: Word, key: Reg, position: Word) -> None:
        self.code.set_field(self.memory, number * 2, key)
        self.code.set_field(self.memory, number * 2 + 1, position)

    def store(self, first: Word, keys: Reg) -> None:
        """A vector of keys, each at its own position."""
        code, width = self.code, keys.lanes
        picks = [i // 2 + i % 2 * width for i in range(2 * width)]
        pairs = code.shuffle(keys, code.lane_numbers("i64", width) + first, picks)
        code.store(pairs, code.offset(self.memory, first * 2))

    def _keys(self, first: Reg, count: Reg, width: int) -> tuple[Reg, Reg]:
        """A vector of the keys before `count`, and its mask."""
        code = self.code
        mask = code.first_lanes((count - first) * 2, 2 * width)
        pairs = code.load(code.offset(self.memory, first * 2), "i64", 2 * width, mask)
        keys = code.shuffle(pairs, pairs, range(0, 2 * width, 2))
        return keys, code.first_lanes(count - first, width)

    def sorted(self, count: Reg) -> Reg:
        """Sorts the first `count`, and gives the memory that they then lie in."""
        found = self.code.variable(self.spare)
        with self.code.when(count <= MOST_RANKED) as otherwise:
            self._rank(count)
        with otherwise():
            found.set(self._by_digits(count))
        return found.get()

    def _move(self, source: Reg, number: Reg, target: Reg, rank: Reg) -> None:
        code = self.code
        code.store(
            code.load(code.offset(source, number * 2), lanes=2), code.offset(target, rank * 2)
        )

    def _rank(self, count: Reg) -> None:
        """Each pair goes to the number of pairs that come before it."""
        code, width = self.code, self.width // 2
        with code.loop(0, count, width) as first:
            keys, _ = self._keys(first, count, width)
            own, ranks = code.lane_numbers("i64", width) + first, code.variable(0, "i64", width)
            with code.loop(0, count) as rival:
                key = code.field(self.memory, rival * 2)
                is_ahead = (keys > key) | (keys.eq(key) & (own > rival))
                ranks.set(ranks.get() - is_ahead.to("i64", "arith.extsi"))
            code.store(ranks.get(), code.offset(self.counts, first))
        with code.loop(0, count) as number:
            self._move(self.memory, number, self.spare, code.field(self.counts, number))

    def _extremes(self, count: Reg) -> tuple[Reg, Reg]:
        code, width = self.code, self.width // 2
        some = code.field(self.memory, 0)
        low, high = (code.variable(some, lanes=width) for _ in range(2))
        with code.loop(0, count, width) as first:
            keys, mask = self._keys(first, count, width)
            keys = code.select(mask, keys, some)
            low.set(code.minimum(low.get(), keys))
            high.set(code.maximum(high.get(), keys))
        return code.fold_lanes(low.get(), code.minimum), code.fold_lanes(high.get(), code.maximum)

    def _by_digits(self, count: Reg) -> Reg:
        """A radix sort, from the lowest digit up, of how far each key is above the least."""
        code, (low, high) = self.code, self._extremes(count)
        bits = 64 - code.count_bits("ctlz", high - low)
        most = code.minimum(62 - code.count_bits("ctlz", count), WIDEST_DIGIT)
        passes = (bits + most - 1) // most
        each = (bits + passes - 1) // code.maximum(passes, 1)
        source, target = code.variable(self.memory), code.variable(self.spare)
        with code.loop(0, passes) as digit:
            reading, writing, digits = source.get(), target.get(), 1 << each

            def counter(number: Reg) -> Reg:
                above = code.field(reading, number * 2) - low
                return code.offset(self.counts, (above >> digit * each) & (digits - 1))

            with code.loop(0, digits, self.width) as first:
                code.store(code.constant(0, "i64", self.width), code.offset(self.counts, first))
            with code.loop(0, count) as number:
                code.store(code.load(place := counter(number)) + 1, place)
            total = code.variable(0)
            with code.loop(0, digits) as value:
                before = total.get()
                total.set(before + code.field(self.counts, value))
                code.set_field(self.counts, value, before)
            with code.loop(0, count) as number:
                code.store((rank := code.load(place := counter(number))) + 1, place)
                self._move(reading, number, writing, rank)
            source.set(writing)
            target.set(reading)
        return source.get()
