"""Sorts a plan's work between the GPU and the host, and turns the GPU's copies into kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from opweave import dims
from opweave.dialect.core import scalar
from opweave.dialect.core.scalar import Loop, Memory
from opweave.dtypes import real_dtype
from opweave.kernel.stages import Kernel, Stage
from opweave.runtime import plan as steps
from opweave.runtime.plan import Launch, Layout, Plan, Step


def _copying_kernel(layout: Layout, has_source: bool) -> Kernel:
    loop = Loop.new(0, dims.product(layout.shape))
    source, target = (Memory(layout.dtype, (loop.extent,)) for _ in range(2))
    value = scalar.load(source, [loop.dim]) if has_source else scalar.constant(0, layout.dtype)
    kernel = Kernel(
        [source] * has_source, [target], [Stage("map", target, (loop,), loop.dim, value)]
    )
    kernel.sizes = kernel.symbols()
    return kernel


class Placement:
    """A kernel on the host is called through a plan of its own, with one launch."""

    def __init__(self, kernels: Mapping[str, Kernel], plans: Sequence[Plan]) -> None:
        self._kernels = kernels
        self._copies: dict[tuple[Layout, bool], str] = {}
        self.gpu_kernels: dict[str, Kernel] = {}
        self.host_kernels: dict[str, Kernel] = {}
        self.host_plans: list[Plan] = []
        self.plans = tuple(replace(x, steps=self._block(x, x.steps)) for x in plans)

    def _block(self, plan: Plan, block: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(self._step(plan, step) for step in block)

    def _step(self, plan: Plan, step: Step) -> Step:
        match step:
            case steps.Branch(_, then, otherwise):
                then, otherwise = self._block(plan, then), self._block(plan, otherwise)
                return replace(step, then=then, otherwise=otherwise)
            case steps.Repeat(test, _, body):
                return replace(step, test=self._block(plan, test), body=self._block(plan, body))
            case Launch() if plan.memories[step.memories[-1]].on_gpu:
                self.gpu_kernels[step.kernel] = self._kernels[step.kernel]
            case Launch():
                return self._on_host(plan, step)
            case steps.Copy(source, target, layout):
                memories = (target,) if source is None else (source, target)
                if all(plan.memories[x].on_gpu for x in memories):
                    return self._copy(memories, layout)
        return step

    def _copy(self, memories: tuple[int, ...], layout: Layout) -> Launch:
        """As a kernel, it is recorded with its neighbours."""
        count = dims.product(layout.shape) * (2 if layout.dtype.is_complex() else 1)
        key = Layout(real_dtype(layout.dtype), (count,)), len(memories) == 2
        if key not in self._copies:
            self._copies[key] = f"{'copy' if key[1] else 'clear'}.{len(self._copies)}"
            self.gpu_kernels[self._copies[key]] = _copying_kernel(*key)
        name = self._copies[key]
        return Launch(name, memories, (), 0, self.gpu_kernels[name].bytes, ())

    def _on_host(self, plan: Plan, launch: Launch) -> Launch:
        name, count = f"{launch.kernel}.host.{len(self.host_plans)}", len(launch.memories)
        self.host_kernels[launch.kernel] = self._kernels[launch.kernel]
        numbers = tuple(range(len(launch.failures)))
        self.host_plans.append(
            replace(
                plan,
                name=name,
                inputs=(),
                weights=(),
                outputs=(),
                memories=tuple(steps.Memory("argument", i) for i in range(count)),
                arena_bytes=0,
                constants=(),
                steps=(replace(launch, memories=tuple(range(count)), failures=numbers),),
                functions=(),
            )
        )
        return replace(launch, kernel=name)
