"""A fused loop as a part of a plan, whose sizes may be symbols."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opwire_kernels.device import Array, Device, Launch, Sizer
from opwire_kernels.fuser.axes import Shape
from opwire_kernels.fusion.evaluate import COMPILED_FROM, run_pass, work_per_element
from opwire_kernels.fusion.loop import Domain
from opwire_kernels.fusion.passes import needed_for, plan_passes
from opwire_kernels.fusion.plain import plain_form
from opwire_kernels.fusion.program import Fusion
from opwire_kernels.fusion.reduce import run_in_passes, run_rows
from opwire_kernels.ownership import is_dead_after, owner_of
from opwire_ops import dtypes
from opwire_ops.dtypes import HostArray, Scalar
from opwire_ops.symbolic.dims import Expr


@dataclass(frozen=True)
class FusedLoop:
    """The computation of some values in one launch.

    Attributes:
        shape: What it loops over.
        axes: Those that its reductions run along, counted from the end.
        reshapes: The inputs that need axes of size 1 added or removed to broadcast to `shape`.
        is_whole: Whether each output, and then each input, has an element for each of `shape`.
        outputs: Their shapes.
    """

    fusion: Fusion
    scalars: tuple[Scalar | Expr, ...]
    shape: Shape
    axes: tuple[int, ...]
    reshapes: tuple[tuple[int, Shape], ...]
    is_whole: tuple[bool, ...]
    outputs: tuple[Shape, ...]

    @property
    def key(self) -> Hashable:
        """Equal for loops that do the same. repr tells 0.0 from -0.0."""
        return self, repr(self.scalars)

    @cached_property
    def _constants(self) -> list[HostArray | None]:
        pairs = zip(self.scalars, self.fusion.scalars)
        return [None if isinstance(each, Expr) else _scalar(each, dtype) for each, dtype in pairs]

    @cached_property
    def _compute(self) -> Callable[..., list[Array]]:
        return plain_form(self.fusion)

    @cached_property
    def _reusable(self) -> list[list[int]]:
        """For each output, the inputs whose memory it may take.

        Only the last pass stores. There, whatever else depends on such an input must do so through
        that output, since a GPU's compiler may put any other load after the store.
        """
        fusion, count = self.fusion, len(self.outputs)
        results, reusable = fusion.result_registers, [list[int]() for _ in self.outputs]
        if fusion.reduces and not self.axes:
            return reusable
        varies = (*self.is_whole[:count], *[True] * len(fusion.inputs))
        last = plan_passes(fusion, varies, False).passes[-1]
        roots = {*last.totals, *(results[at] for at in last.stores)}
        for at in last.stores:
            known = {*range(len(fusion.dtypes))}.difference(last.body) | {results[at]}
            others = needed_for(fusion, roots, known)
            kinds = enumerate(zip(fusion.inputs, self.is_whole[count:]))
            alike = (r for r, kind in kinds if kind == (fusion.result_dtypes[at], True))
            reusable[at] = [r for r in alike if r not in others]
        return reusable

    def parts(self, size: Sizer) -> tuple[Fusion, list[HostArray]]:
        """Its Fusion, and the values of that one's scalars."""
        return self.fusion, [
            _scalar(size(each), dtype) if known is None else known  # type: ignore[arg-type]
            for known, each, dtype in zip(self._constants, self.scalars, self.fusion.scalars)
        ]

    def bind(self, size: Sizer) -> Launch:
        _, scalars = self.parts(size)
        domain = Domain((*map(size, self.shape),), self.axes)
        shapes = [(*map(size, shape),) for shape in self.outputs]
        reshapes = [(at, (*map(size, shape),)) for at, shape in self.reshapes]
        work = math.prod(domain.shape) * work_per_element(self.fusion)

        def launch(device: Device, arrays: list[Array]) -> list[Array]:
            if not 0 < work < COMPILED_FROM or device.prefers_tuned(work, COMPILED_FROM):
                return self._launch_routine(device, domain, shapes, reshapes, arrays, scalars)
            for at, shape in reshapes:
                arrays[at] = arrays[at].reshape(shape)
            results = self._compute(domain, *arrays, *scalars)
            for at, shape in enumerate(shapes):
                results[at] = result = np.asarray(results[at], None, "C")
                if result.shape != shape:
                    layout = domain.shape if self.is_whole[at] else domain.kept
                    results[at] = _spread(result, layout).reshape(shape)
            return results

        return launch

    def _launch_routine(
        self,
        device: Device,
        domain: Domain,
        shapes: Sequence[tuple[int, ...]],
        reshapes: Sequence[tuple[int, tuple[int, ...]]],
        arrays: list[Array],
        scalars: Sequence[HostArray],
    ) -> list[Array]:
        fusion, run = self.fusion, run_pass.__call__
        if fusion.reduces:
            # The terms take no memory, but a GPU's kernel cannot be cancelled, so they are bounded.
            device.check_room(domain.shape, "bool")
            run = run_rows if all(domain.shape) else run_in_passes
        outputs: list[Array] = []
        for shape, dtype, candidates in zip(shapes, fusion.result_dtypes, self._reusable):
            dead = _dead_input(device, arrays, candidates)
            outputs.append(device.empty(shape, dtype) if dead is None else _as(dead, shape))
        for at, shape in reshapes:
            arrays[at] = arrays[at].reshape(shape)
        pairs = zip(outputs, self.is_whole)
        outs = [_as(out, domain.shape if is_whole else domain.kept) for out, is_whole in pairs]
        run(device, domain, outs, fusion, arrays, scalars)
        return outputs


def _scalar(value: Scalar, dtype: str) -> HostArray:
    if type(value) is int and dtype == "float64":  # A size, which is converted at each new one.
        return np.array(float(value))
    return dtypes.store([value], dtype).reshape(())


def _as(array: Array, shape: tuple[int, ...]) -> Array:
    return array if array.shape == shape else array.reshape(shape)


def _spread(result: HostArray, shape: tuple[int, ...]) -> HostArray:
    """A result with as many elements as `shape`, to which it broadcasts."""
    return result if result.size == math.prod(shape) else np.broadcast_to(result, shape).copy()


def _dead_input(device: Device, arrays: list[Array], candidates: Sequence[int]) -> Array | None:
    """One of the inputs that nothing else can read, and that fills its memory in order."""
    for at in candidates:
        if not is_dead_after(arrays, at):
            continue
        array = arrays[at]
        if array.flags.c_contiguous and owner_of(array).nbytes == array.nbytes > 0:
            device.will_write(array)
            return array
    return None
