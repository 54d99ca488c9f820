"""avg_pool3d: validation, tiling and execution."""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import FLOAT64, Array, as_array
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import (
    WORK_PER_ELEMENT,
    Cost,
    Job,
    Operation,
    Results,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.pooling import lowering
from tensorserve.kernels.pooling.geometry import Axis, lay_out_axes
from tensorserve.kernels.pooling.lowering import Volume
from tensorserve.kernels.pooling.parameters import PoolParameters
from tensorserve.kernels.runtime import get_runtime
from tensorserve.kernels.runtime.workers import Tile, even_slices, tile_count


class _Piece(NamedTuple):
    source: Tile
    target: Tile
    volume: Volume


def _cut(volume: Volume, threads: int) -> list[_Piece]:
    """Cut across planes, then depth, then height, as far as needed to stay in cache."""
    inputs = volume.planes * math.prod(axis.length for axis in volume.axes)
    outputs = volume.planes * math.prod(axis.windows for axis in volume.axes)
    wanted = tile_count(
        0.25 * inputs + 1.2 * outputs,
        (inputs + 2 * outputs) * volume.sum_dtype.itemsize / 3,
        threads,
    )
    if volume.planes >= wanted and (volume.planes % wanted == 0 or volume.planes >= 3 * threads):
        stacks, wanted = even_slices(volume.planes, wanted), 1
    else:
        stacks = even_slices(volume.planes, volume.planes)
        wanted = -(-wanted // volume.planes)
        wanted += -wanted % (threads // math.gcd(threads, volume.planes))

    parts: list[list[tuple[slice, slice, Axis]]] = []
    for axis in volume.axes:
        # Neighbouring tiles both read the overlap of their windows, so keep it a small share.
        most = max(1, axis.windows * axis.stride // max(axis.stride, axis.kernel - axis.stride))
        runs = even_slices(axis.windows, min(wanted, most))
        parts.append([(run, *axis.part(run)) for run in runs])
        wanted = wanted // len(runs) if wanted >= 4 * len(runs) or len(runs) == 1 else 1
    return [
        _Piece(
            (stack, *(source for _, source, _ in part)),
            (stack, *(target for target, _, _ in part)),
            Volume(stack.stop - stack.start, tuple(axis for _, _, axis in part), *volume[2:]),
        )
        for stack in stacks
        for part in itertools.product(*parts)
    ]


_cut_small = lru_cache(maxsize=128)(_cut)


def _pool(x: Array, volume: Volume) -> Array:
    runtime = get_runtime()
    shape = tuple(axis.windows for axis in volume.axes)
    out = np.empty(x.shape[:-3] + shape, x.dtype)
    if not out.size:
        return out
    source, target = x.reshape(volume.planes, *x.shape[-3:]), out.reshape(volume.planes, *shape)

    def pool_piece(piece: _Piece) -> None:
        tile, into = source[piece.source], target[piece.target]
        if not tile.size:
            into[...] = 0
            return
        choose = lowering.fastest_program if runtime.tuned_for_cpu else lowering.plain_program
        for probe in runtime.run_into(choose(piece.volume), [tile], into):
            if not np.isfinite(probe).all():
                runtime.run_into(lowering.contained_program(piece.volume), [tile], into)
                return

    if not runtime.tuned_for_cpu:
        pieces = [_Piece((), (), volume)]
    else:
        # The pieces of a huge volume are too many to keep, and cost little beside its pooling.
        cut = _cut_small if x.size + out.size < 2**25 else _cut
        pieces = cut(volume, runtime.workers.threads)
    runtime.workers.for_each(pool_piece, pieces)
    return out


def _plan(tensors: Tensors, parameters: PoolParameters) -> Job:
    x = tensors["x"]
    if x.dtype.char not in "efd":
        raise InvalidTypeError(f"x must have dtype float16, float32 or float64, not {x.dtype}", "x")
    if x.ndim not in (4, 5):
        raise InvalidValueError(
            f"x must have shape (N, C, D, H, W) or (C, D, H, W), not {x.shape}", "x"
        )
    axes = lay_out_axes(x.shape[-3:], parameters)
    volume = Volume(math.prod(x.shape[:-3]), axes, x.dtype, parameters.divisor_override)
    outputs = max(volume.planes, 1) * axes[0].windows * axes[1].windows * axes[2].windows

    def run() -> Results:
        return {"output": _pool(x, volume)}

    return Job(Cost(WORK_PER_ELEMENT * (x.size + outputs), outputs * x.itemsize), run)


AVG_POOL3D = Operation(
    name="avg_pool3d",
    summary="Average the windows of a volume",
    parameters=PoolParameters,
    inputs=(
        TensorSpec(
            "x", "(N, C, D, H, W) or (C, D, H, W), any float.", FLOAT64, (-1,) * 5, any_float=True
        ),
    ),
    outputs=(TensorSpec("output", "The rank and dtype of x.", FLOAT64, (-1,) * 5, any_float=True),),
    planner=_plan,
    example={"x": [[[[1, 2], [3, 4]], [[5, 6], [7, 8]]]], "kernel_size": 2, "stride": 2},
)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    pad_mode: str = "valid",
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    extra_depth_pad: str = "back",
) -> Array:
    """Average the windows of an (N, C, D, H, W) or (C, D, H, W) array, keeping rank and dtype."""
    parameters = {
        "kernel_size": kernel_size,
        "stride": stride,
        "pad_mode": pad_mode,
        "padding": padding,
        "ceil_mode": ceil_mode,
        "count_include_pad": count_include_pad,
        "divisor_override": divisor_override,
        "extra_depth_pad": extra_depth_pad,
    }
    return AVG_POOL3D.call({"x": as_array(x, "x")}, parameters)["output"]
