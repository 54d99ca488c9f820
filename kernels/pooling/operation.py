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
from tensorserve.kernels.runtime import Runtime, get_runtime, workers
from tensorserve.kernels.runtime.workers import (
    Tile,
    even_slices,
    is_short,
    is_worth_threads,
    tile_count,
)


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


def _finite(probes: list[Array]) -> bool:
    return all(np.isfinite(probe).all() for probe in probes)


def _pool_whole(runtime: Runtime, x: Array, volume: Volume) -> Array | None:
    """None where tiles would be faster."""
    if not runtime.tuned_for_cpu:
        return runtime.run(lowering.plain_program(volume).program, x)[0]
    outputs = volume.planes * math.prod([axis.windows for axis in volume.axes])
    if (x.size + outputs) * x.itemsize > 8 * workers.TILE_BYTES:
        return None
    program, _, nanoseconds = lowering.fastest_program(volume)
    threads = runtime.workers.threads
    # ONNX Runtime shares out its pooling by planes, and leaves slices to one thread.
    shared = 0.85 if volume.planes > 1 else 0.3
    if not is_short(nanoseconds * shared, nanoseconds * (1 - shared), threads):
        return None
    out, *probes = runtime.run(program, x, threaded=is_worth_threads(nanoseconds / 2, threads))
    return out if _finite(probes) else runtime.run(lowering.contained_program(volume).program, x)[0]


def _pool_in_tiles(runtime: Runtime, x: Array, volume: Volume) -> Array:
    source = x.reshape(volume.planes, *x.shape[-3:])
    out = np.empty((volume.planes, *(axis.windows for axis in volume.axes)), x.dtype)

    def pool_piece(piece: _Piece) -> None:
        tile, into = source[piece.source], out[piece.target]
        if not tile.size:
            into[...] = 0
            return
        for choose in (lowering.fastest_program, lowering.contained_program):
            program, shape, _ = choose(piece.volume)
            if _finite(runtime.run_into(program, [tile], into, shape)):
                return

    # The pieces of a huge volume are too many to keep, and cost little beside its pooling.
    cut = _cut_small if x.size + out.size < 2**25 else _cut
    runtime.workers.for_each(pool_piece, cut(volume, runtime.workers.threads))
    return out


def _pool(x: Array, volume: Volume) -> Array:
    shape = x.shape[:-3] + tuple([axis.windows for axis in volume.axes])
    if not x.size:
        return np.zeros(shape, x.dtype)
    runtime = get_runtime()
    out = _pool_whole(runtime, x, volume)
    return (_pool_in_tiles(runtime, x, volume) if out is None else out).reshape(shape)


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
