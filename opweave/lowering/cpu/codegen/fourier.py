"""Emits `Butterflies`: a fast Fourier transform in place, of as many rows as there are lanes.

A real signal is taken for a complex one of half the length, and the two spectra in it are parted.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweave.dialect.core import scalar
from opweave.kernel.steps import is_multiple
from opweave.lowering.codegen.arithmetic import register_type
from opweave.lowering.codegen.builder import Reg, Word, bytes_of
from opweave.lowering.cpu.codegen.frame import Frame
from opweave.lowering.cpu.schedules.fourier import Butterflies
from opweave.lowering.cpu.schedules.products import lanes_of, tiles_of


class _Complex(NamedTuple):
    re: Reg
    im: Reg

    def _with(self, name: str, other: _Complex) -> _Complex:
        return _Complex(*(a.code.apply(name, a, b) for a, b in zip(self, other, strict=True)))

    def plus(self, other: _Complex) -> _Complex:
        return self._with("arith.addf", other)

    def minus(self, other: _Complex) -> _Complex:
        return self._with("arith.subf", other)

    def scaled(self, factor: Reg) -> _Complex:
        return self._with("arith.mulf", _Complex(factor, factor))

    def plus_scaled(self, other: _Complex, factor: Reg) -> _Complex:
        pairs = zip(self, other, strict=True)
        return _Complex(*(a.code.apply("math.fma", b, factor, a) for a, b in pairs))

    def times(self, other: _Complex) -> _Complex:
        return self.scaled(other.re).plus_scaled(self.times_i(), other.im)

    def conjugate(self) -> _Complex:
        return _Complex(self.re, self.im.code.apply("arith.negf", self.im))

    def times_i(self) -> _Complex:
        return self.conjugate().swapped()

    def swapped(self) -> _Complex:
        return _Complex(self.im, self.re)


class _Transform:
    def __init__(self, frame: Frame, schedule: Butterflies) -> None:
        assert frame.kernel.fourier is not None
        self.frame, self.code, self.plan = frame, frame.code, frame.kernel.fourier
        stage, self.points = frame.kernel.stages[0], self.plan.points
        self.dtype, self.lanes = stage.target.dtype, lanes_of(frame.machine, stage)
        self.element, self.radices = register_type(self.dtype), schedule.radices(self.points)
        roots = np.exp(-2j * np.pi * np.arange(2 * self.points) / (2 * self.points))
        self.roots = self.code.table(roots.view(float).astype(self.dtype.to_numpy()).tobytes())
        # The passes leave each result at the number whose digits are its own, in reverse.
        self.places = self.code.table(
            np.arange(self.points, dtype="<i8").reshape(self.radices).T.tobytes()
        )

    def number(self, value: float) -> Reg:
        return self.frame.at().scalar(scalar.constant(value, self.dtype))

    def root(self, halves: Word) -> _Complex:
        """`exp(-i pi halves / points)`."""
        return _Complex(
            *(self.code.look_up(self.roots, halves * 2 + i, self.element) for i in (0, 1))
        )

    def _parts(self, memory: Reg, at: Word) -> list[Reg]:
        first = self.code.offset(memory, at * (2 * self.lanes), self.element)
        return [first, self.code.offset(first, self.lanes, self.element)]

    def get(self, memory: Reg, at: Word) -> _Complex:
        return _Complex(
            *(self.code.load(x, self.element, self.lanes) for x in self._parts(memory, at))
        )

    def set(self, memory: Reg, at: Word, z: _Complex) -> None:
        for part, place in zip(z, self._parts(memory, at), strict=True):
            self.code.store(part, place)

    def result(self, memory: Reg, number: Word) -> _Complex:
        return self.get(memory, self.code.look_up(self.places, number, "i64"))

    def _turned(self, z: _Complex, turns: float) -> _Complex:
        """`z * exp(-2 pi i turns)`, for less than half a turn."""
        if turns in (0, 0.25):
            return z.swapped().conjugate() if turns else z
        root = cmath.exp(-2j * math.pi * turns)
        return z.times(_Complex(self.number(root.real), self.number(root.imag)))

    def _small(self, zs: Sequence[_Complex]) -> list[_Complex]:
        """The transform of a few numbers in registers."""
        count = len(zs)
        if count % 2 == 0:
            even, odd = self._small(zs[::2]), self._small(zs[1::2])
            pairs = [
                (a, self._turned(b, k / count))
                for k, (a, b) in enumerate(zip(even, odd, strict=True))
            ]
            return [*(a.plus(b) for a, b in pairs), *(a.minus(b) for a, b in pairs)]
        half, found = range(1, count // 2 + 1), [zs[0]] * count
        for j in half:
            found[0] = found[0].plus(zs[j].plus(zs[-j]))
        for k in half:  # Results `k` and `-k` have the same cosines, and opposite sines.
            cosines, sines = (
                zs[0],
                zs[1].minus(zs[-1]).scaled(self.number(math.sin(math.tau * k / count))),
            )
            for j in half:
                angle = math.tau * j * k / count
                cosines = cosines.plus_scaled(zs[j].plus(zs[-j]), self.number(math.cos(angle)))
                if j > 1:
                    sines = sines.plus_scaled(zs[j].minus(zs[-j]), self.number(math.sin(angle)))
            found[k], found[-k] = cosines.minus(sines.times_i()), cosines.plus(sines.times_i())
        return found

    def run(self, memory: Reg) -> None:
        span = self.points
        for radix in self.radices:
            gap = span // radix
            with self.code.loop(0, self.points, span) as block, self.code.loop(0, gap) as j:
                first, _ = self._parts(memory, block + j)
                zs = self._small([self.get(first, gap * i) for i in range(radix)])
                for i, z in enumerate(zs):
                    turns = j * (2 * i * self.points // span)
                    self.set(first, gap * i, z.times(self.root(turns)) if i and gap > 1 else z)
            span = gap

    def part_spectra(self, source: Reg, target: Reg) -> None:
        """From the transform of the even and odd samples as one signal, to that of the samples."""
        half = self.number(self.plan.scale / 2)
        with self.code.loop(1, self.points // 2 + 1) as k:
            a, b = self.result(source, k), self.result(source, self.points - k).conjugate()
            even, odd = a.plus(b), a.minus(b).times(self.root(k)).times_i()
            self.set(target, k, even.minus(odd).scaled(half))
            self.set(target, self.points - k, even.plus(odd).conjugate().scaled(half))
        z, zero = self.result(source, 0), self.code.constant(0, self.element, self.lanes)
        for at, name in ((0, "arith.addf"), (self.points, "arith.subf")):
            real = self.code.apply(
                "arith.mulf", self.code.apply(name, *z), self.number(self.plan.scale)
            )
            self.set(target, at, _Complex(real, zero))

    def join_spectra(self, memory: Reg) -> None:
        """The reverse, in place. With the parts swapped, the forward transform is the inverse."""
        with self.code.loop(1, self.points // 2 + 1) as k:
            a, b = self.get(memory, k), self.get(memory, self.points - k).conjugate()
            even, odd = a.plus(b), a.minus(b).times(self.root(k).conjugate()).times_i()
            self.set(memory, k, even.plus(odd).swapped())
            self.set(memory, self.points - k, even.minus(odd).conjugate().swapped())
        ends = self.get(memory, 0).re, self.get(memory, self.points).re
        self.set(
            memory, 0, _Complex(*(self.code.apply(f"arith.{x}f", *ends) for x in ("sub", "add")))
        )

    def put_in_order(self, source: Reg, target: Reg) -> None:
        with self.code.loop(0, self.points) as k:
            z = self.result(source, k).scaled(self.number(self.plan.scale))
            self.set(target, k, z.swapped() if self.plan.kind == "to_real" else z)


def emit_fourier(frame: Frame, schedule: Butterflies) -> None:
    transform, code = _Transform(frame, schedule), frame.code
    (x,), (y,), lanes, element = (
        frame.kernel.inputs,
        frame.kernel.outputs,
        transform.lanes,
        transform.element,
    )
    reads, writes, size = int(x.shape[1]), int(y.shape[-1]), bytes_of(element)
    given, made = (frame.scratch(count * lanes, element) for count in (reads, writes))
    tiles, first = tiles_of(scalar.Loop.named("row", x.shape[0]), lanes)
    with frame.tasks([tiles]):
        start = frame.size(first)
        rows = code.minimum(frame.size(x.shape[0]) - start, lanes)
        if not is_multiple(x.shape[0], lanes):
            with code.when(code.word(rows) < lanes), code.loop(0, reads * lanes, lanes) as at:
                code.store(code.constant(0, element, lanes), code.offset(given, at, element))
        source = code.offset(frame.places[x].pointer, start * reads, element)
        frame.transpose(size, source, reads, given, lanes, rows, reads)
        if transform.plan.kind == "to_real":
            transform.join_spectra(given)
        transform.run(given)
        if transform.plan.kind == "of_real":
            transform.part_spectra(given, made)
        else:
            transform.put_in_order(given, made)
        target = code.offset(frame.places[y].pointer, start * writes, element)
        frame.transpose(size, made, lanes, target, writes, writes, rows)
