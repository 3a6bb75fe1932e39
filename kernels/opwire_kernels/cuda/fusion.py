"""The fuser's CUDA C emitter."""

import functools
import math
from collections.abc import Sequence

from opwire_kernels.cuda.launcher import Launcher, with_prelude
from opwire_kernels.device import Array
from opwire_kernels.fusion.evaluate import run_fusion
from opwire_kernels.fusion.loop import Access, Loop, plan_loop, scalar_arguments
from opwire_kernels.fusion.program import Fusion, assignments, storage_type
from opwire_ops.dtypes import HostArray

_PACK_BYTES = 16  # The widest load.

# A thread handles one pack of neighbouring elements. Array 0 is the output.
_TEMPLATE = """
extern "C" __global__ void fused({parameters}) {{
  int64 rest = thread_index();
  if (rest >= packs) return;
  int64 coordinate;
{locate}
{load}
  Pack<{result_type}, {width}> result;
#pragma unroll
  for (int i = 0; i < {width}; ++i) {{
{body}
  }}
  *reinterpret_cast<Pack<{result_type}, {width}>*>(p0) = result;
}}
"""


@functools.cache
def emit(fusion: Fusion, accesses: tuple[Access, ...], rank: int, width: int) -> str:
    kinds = [storage_type(dtype) for dtype in (fusion.dtypes[-1], *fusion.inputs)]
    arrays, first_scalar = range(len(kinds)), len(fusion.inputs)
    parameters = [
        "int64 packs",
        *(f"int64 size{axis}" for axis in range(1, rank)),
        *(f"{'const ' * bool(n)}{kinds[n]}* __restrict__ p{n}" for n in arrays),
        *(f"int64 stride{n}_{axis}" for n in arrays for axis in range(rank)),
        *(f"{storage_type(d)} r{n}" for n, d in enumerate(fusion.scalars, first_scalar)),
    ]
    locate, load, body = [], [], []
    for axis in reversed(range(rank)):
        locate.append(f"coordinate = {f'take_digit(rest, size{axis})' if axis else 'rest'};")
        locate += [f"p{n} += coordinate * stride{n}_{axis};" for n in arrays]
    for n in arrays[1:]:
        if accesses[n] == "contiguous":
            load.append(
                f"auto pack{n} = *reinterpret_cast<const Pack<{kinds[n]}, {width}>*>(p{n});"
            )
            body.append(f"auto r{n - 1} = pack{n}.items[i];")
        else:
            load.append(f"auto r{n - 1} = *p{n};")
    body += [f"auto {line};" for line in assignments(fusion)]
    body.append(f"result.items[i] = r{len(fusion.dtypes) - 1};")
    return with_prelude(
        _TEMPLATE.format(
            parameters=", ".join(parameters),
            locate="\n".join(f"  {line}" for line in locate),
            load="\n".join(f"  {line}" for line in load),
            body="\n".join(f"    {line}" for line in body),
            result_type=kinds[0],
            width=width,
        )
    )


def _pack_width(device: Launcher, loop: Loop, arrays: Sequence[Array]) -> int:
    """The most elements that every array can load or store at once, aligned."""
    if "strided" in loop.accesses:
        return 1
    width = math.gcd(loop.sizes[-1], _PACK_BYTES)
    for array, strides, access in zip(arrays, loop.strides, loop.accesses):
        if access == "contiguous":
            start = device.address(array) // array.itemsize
            width = math.gcd(width, _PACK_BYTES // array.itemsize, start, *strides[:-1])
    return width


@run_fusion.tuned("cuda")
def _(
    device: Launcher,
    out: Array,
    fusion: Fusion,
    inputs: Sequence[Array],
    scalars: Sequence[HostArray],
) -> None:
    if not out.size:
        return
    arrays, loop = [out, *inputs], plan_loop(out, inputs)
    width = _pack_width(device, loop, arrays)
    packs, sizes = out.size // width, [*loop.sizes[:-1], loop.sizes[-1] // width]
    strides = [stride for each in loop.strides for stride in (*each[:-1], each[-1] * width)]
    source = emit(fusion, loop.accesses, len(sizes), width)
    arguments = (packs, *sizes[1:], *arrays, *strides, *scalar_arguments(fusion, scalars))
    device.launch(source, "fused", packs, *arguments)
