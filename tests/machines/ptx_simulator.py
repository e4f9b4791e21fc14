"""Runs a PTX kernel on NumPy arrays, by the meanings that the PTX manual gives.

It checks indexing, alignment, fragment layouts, races in shared memory and the waits on
asynchronous work: a copy lands and a warpgroup's product reads its operands only when they are
waited for. It says nothing of a real GPU's speed.
"""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from machines.ptx_arithmetic import TYPES, bits_of, compute, typed
from machines.ptx_races import SEVERAL, Races

COLLECTIVE = ("bar", "shfl", "ldmatrix", "mma", "wgmma")
DONE = 2**30


class Instruction(NamedTuple):
    guard: str
    name: str
    parts: list
    operands: list


@functools.cache
def parse(ptx):
    """The instructions, and the position of each label."""
    body = re.sub(r"//.*", "", ptx[ptx.index("{", ptx.index(".entry")) + 1 : ptx.rindex("}")])
    program, labels = [], {}
    for label, text in re.findall(r"[\s{}]*(?:(\$\w+):|([^;]+);)", body):
        if label:
            labels[label] = len(program)
        elif not text.startswith("."):
            guard, word, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", text, re.S).groups("")
            name, *parts = word.split(".")
            found = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^,\s]+", rest)
            operands = [re.findall(r"[^{},\s]+", x) if x[0] == "{" else x for x in found]
            program.append(Instruction(guard, name, parts, operands))
    return program, labels


class Launch:
    """All the threads of all the blocks. `memory` is the device's, and starts at `base`."""

    def __init__(self, ptx, groups, threads, shared_bytes, parameters, memory, base):
        self.program, self.labels = parse(ptx)
        self.memory, self.base, self.shared_bytes = memory, base, shared_bytes
        self.shared = np.full(groups * shared_bytes, 0xFF, np.uint8)  # NaN, in every float type.
        self.races = Races(groups, shared_bytes)
        self.block, thread = np.divmod(np.arange(groups * threads, dtype=np.uint64), threads)
        self.registers = defaultdict(lambda: np.zeros_like(thread))
        self.registers |= {
            "%tid.x": thread,
            "%ctaid.x": self.block,
            "%nctaid.x": thread * 0 + groups,
        }
        self.parameters, self.threads = parameters, threads
        self.pending = {"cp": [[]], "wgmma": [[]]}
        self.active = np.arange(len(thread))

    def run(self):
        counters = np.zeros(len(self.block), int)
        waits = np.array([x.name in COLLECTIVE for x in self.program] + [True])
        while (position := counters.min()) < DONE:
            if waits[position] and (free := ~waits[np.minimum(counters, len(self.program))]).any():
                position = counters[free].min()
            guard, name, parts, operands = self.program[position]
            self.active = np.flatnonzero(counters == position)
            counters[self.active] += 1
            if guard:
                self.active = self.active[(self.get(guard.lstrip("!")) & 1) != (guard[0] == "!")]
            if name in ("bra", "ret"):
                counters[self.active] = self.labels[operands[0]] if operands else DONE
            elif hasattr(self, f"_{name}"):
                getattr(self, f"_{name}")(parts, *operands)
            else:
                with np.errstate(all="ignore"):
                    self.set(operands[0], compute(name, parts, [*map(self.get, operands[1:])]))

    def get(self, operand):
        if operand in self.registers or operand[0] == "%":
            return self.registers[operand][self.active]
        text = re.sub("^0[fd]", "0x", operand.removesuffix("U"))
        number = 0 if operand == "workgroup_memory" else int(text, 0)
        return np.full(len(self.active), number % 2**64, np.uint64)

    def set(self, register, bits):
        self.registers[register][self.active] = bits

    def address(self, operand):
        start, _, offset = operand.strip("[]").partition("+")
        return self.get(start).astype(np.int64) + int(offset or 0)

    def locate(self, space, address, size, block=None):
        """An array of bytes, and the positions in it of an access."""
        assert not (address % size).any(), "a misaligned access"
        if space == "shared":
            block = self.block[self.active] if block is None else block
            memory, first, limit = self.shared, address & 0xFFFFFFFF, self.shared_bytes
            start = first + block.astype(np.int64) * limit
        else:
            memory, first, limit = self.memory, address - self.base, len(self.memory)
            start = first
        assert ((first >= 0) & (first + size <= limit)).all(), f"an access outside {space} memory"
        return memory, start[..., None] + np.arange(size)

    def read(self, space, address, dtype, count=1, block=None, threads=SEVERAL):
        memory, where = self.locate(space, address, count * dtype.itemsize, block)
        if space == "shared":
            self.races.read(where, threads)
        return memory[where].view(dtype)

    def _ld(self, parts, targets, source):
        if parts[0] == "param":
            number, offset = re.search(r"_(\d)(?:\+(\d))?]", source).groups(0)
            return self.set(targets, self.parameters[int(number)] >> 8 * int(offset))
        targets = np.atleast_1d(targets)
        found = self.read(
            parts[0], self.address(source), TYPES[parts[-1]], len(targets), threads=self.active
        )
        for target, values in zip(targets, found.T, strict=True):
            self.set(target, bits_of(values))

    def _st(self, parts, target, sources):
        values = np.stack(
            [typed(self.get(x), TYPES[parts[-1]]) for x in np.atleast_1d(sources)], -1
        )
        memory, where = self.locate(parts[0], self.address(target), values.view("u1").shape[-1])
        if parts[0] == "shared":
            self.races.write(where, self.active)
        memory[where] = values.view("u1")

    def _atom(self, parts, result, target, *sources):
        dtype, old = TYPES[parts[-1]], []
        memory, where = self.locate("global", self.address(target), dtype.itemsize)
        for place, *x in zip(where, *(typed(self.get(s), dtype) for s in sources), strict=True):
            old.append(before := memory[place].view(dtype))
            if "cas" in parts:
                after = np.where(before == x[0], x[1], before)
            else:
                after = (np.add if "add" in parts else np.maximum)(before, x[0])
            memory[place] = after.view("u1")
        self.set(result, bits_of(np.concatenate(old)))

    def _mov(self, parts, target, source):
        width = 8 * TYPES[parts[-1]].itemsize
        if isinstance(source, list):
            width //= len(source)
            pieces = (self.get(x) % 2**width << width * i for i, x in enumerate(source))
            return self.set(target, sum(pieces))
        value, targets = self.get(source), np.atleast_1d(target)
        for i, register in enumerate(targets):
            self.set(register, value >> width // len(targets) * i)

    def _bar(self, parts, number):
        counts = np.bincount(self.block[self.active].astype(int))
        assert set(counts) <= {0, self.threads}, "only some of a block's threads reach a barrier"
        self.races.barrier(np.flatnonzero(counts))

    def _fence(self, parts):
        pass

    def _shfl(self, parts, target, source, distance, clamp, members):
        assert "bfly" in parts
        partners = self.active ^ self.get(distance).astype(int)
        assert np.isin(partners, self.active).all(), "a shuffle with a thread that is elsewhere"
        value = self.registers[source][partners] if source[0] == "%" else self.get(source)
        self.set(target.partition("|")[0], value)

    def _grouping(self, kind, parts, operands):
        """Commits or waits, and says whether the instruction was one of those."""
        groups = self.pending[kind]
        if "commit_group" in parts:
            groups.append([])
        while "wait_group" in parts and len(groups) > 1 + int(operands[0]):
            for work in groups.pop(0):
                work()
        return not {"commit_group", "wait_group", "fence"}.isdisjoint(parts)

    def _cp(self, parts, *operands):
        if not self._grouping("cp", parts, operands):
            target, source, _, size = operands
            data = self.read("global", self.address(source), TYPES["u8"], 16)
            data *= np.arange(16) < (self.get(size) & 31)[:, None]
            memory, where = self.locate("shared", self.address(target), 16)

            def write(values, threads=self.active):
                self.races.write(where, threads)
                memory[where] = values

            write(0xFF)
            self.pending["cp"][-1].append(functools.partial(write, data))

    def _ldmatrix(self, parts, targets, source):
        rows = self.read("shared", self.address(source), TYPES["u16"], 8).reshape(-1, 4, 8, 8)
        squares = rows.swapaxes(2, 3) if "trans" in parts else rows
        for i, target in enumerate(targets):  # Thread t has row t // 4, from column 2 * (t % 4).
            self.set(target, squares[:, i].reshape(-1).view("u4"))

    def _squares(self, registers, dtype):
        """By register and warp, the 8 x 8 halves that `_ldmatrix` deals out."""
        words = np.stack([self.get(x) for x in registers]).astype("u4")
        return words.view(dtype).reshape(len(registers), -1, 8, 8).astype("f8")

    def _accumulate(self, targets, sources, product, threads):
        """Adds each warp's 16 rows. Four registers have two columns of rows g and g + 8."""
        pairs = product.reshape(-1, 2, 8, len(targets) // 4, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        sums = [typed(self.registers[x][threads], TYPES["f32"]) for x in sources]
        for target, old, new in zip(targets, sums, pairs.reshape(len(targets), -1), strict=True):
            self.registers[target][threads] = bits_of((old + new).astype("f4"))

    @np.errstate(all="ignore")
    def _mma(self, parts, targets, left, right, sums):
        a, b = (self._squares(x, TYPES[parts[-2]]) for x in (left, right))
        product = np.block([[a[0], a[2]], [a[1], a[3]]]) @ np.block([b[0], b[1]]).swapaxes(1, 2)
        self._accumulate(targets, sums, product, self.active)

    def _tile(self, descriptor, length, transposed, dtype, block):
        """Each warpgroup's `length` x 16 operand, as the 128-byte swizzle lays it out."""
        assert (descriptor >> 62 == 1).all()
        start, leading, stride = (
            (descriptor >> bit & 0x3FFF).astype(int)[:, None, None] << 4 for bit in (0, 16, 32)
        )
        i, k = np.ogrid[:length, :16]
        if transposed:
            address = start + i % 64 * 2 + i // 64 * leading + k % 8 * 128 + k // 8 * stride
        else:
            address = start + i % 8 * 128 + i // 8 * stride + k * 2
        address ^= (address >> 7 & 7) << 4
        return self.read("shared", address, dtype, 1, block[:, None, None])[..., 0].astype("f8")

    def _wgmma(self, parts, *operands):
        if self._grouping("wgmma", parts, operands):
            return
        sums, left, right, *scales, left_transposed, right_transposed = operands
        assert scales == ["1"] * 3
        threads, dtype = self.active, TYPES[parts[-1]]
        sides = [(left, 64, left_transposed), (right, 2 * len(sums), right_transposed)]
        sides = [(self.get(x)[::128], length, flag == "1") for x, length, flag in sides]

        @np.errstate(all="ignore")
        def tiles():
            return [self._tile(*side, dtype, self.block[threads[::128]]) for side in sides]

        @np.errstate(all="ignore")
        def multiply():
            a, b = tiles()
            self._accumulate(sums, sums, a @ b.swapaxes(1, 2), threads)

        tiles()  # It may start to read at once.
        self.pending["wgmma"][-1].append(multiply)
