"""shuffle_dim: reorder one axis."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PlainValidator, TypeAdapter, WithJsonSchema

from tensorserve.kernels.arrays import Array, DType, as_array, contiguous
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
from tensorserve.kernels.parameters import Boolean, Integer, Parameters, Seed, seed_or_drawn
from tensorserve.kernels.runtime import Graph, Program, Runtime, get_runtime
from tensorserve.kernels.runtime.workers import Tile, is_short, is_worth_threads, split, tile_count

_GATHER_MIN_WORDS = 10
"""Gather pays about as much to start a block as GatherElements does to move ten words."""
_FEW_BLOCKS = 4096
"""Gather moves so many in the time it takes to prepare indices and tiles."""
_WORDS = {np.dtype(name).itemsize: np.dtype(name) for name in ("f8", "f4", "f2", "u1")}
"""Bits are moved, never computed on, so any dtype can travel as these."""


@cache
def _program(operator: str, word: DType) -> Program:
    graph = Graph()
    return graph.finish(graph.op(operator, graph.input(word), graph.input(np.int64), axis=1))


def reorder(x: Array, axis: int, order: Array) -> Array:
    """`numpy.take` for a valid int64 permutation."""
    if not x.nbytes:
        return np.empty(x.shape, x.dtype)
    block = math.prod(x.shape[axis + 1 :]) * x.itemsize
    word = _WORDS[math.gcd(block, 8)]
    words = block // word.itemsize
    source = contiguous(contiguous(x).reshape(-1).view(word)).reshape(-1, len(order), words)
    runtime = get_runtime()
    threads = runtime.tile_threads
    by_block = words >= _GATHER_MIN_WORDS or source.size // words <= _FEW_BLOCKS
    time = source.size * (0.05 * word.itemsize + 8 / words if by_block else 0.7)
    if threads is None or (by_block and is_short(time, 0, threads)):
        threaded = is_worth_threads(time, threads or 1)
        [moved] = runtime.run(_program("Gather", word), source, order, threaded=threaded)
    else:
        moved = _reorder_in_tiles(runtime, source, order, by_block, time)
    return moved.reshape(-1).view(x.dtype).reshape(x.shape)


def _reorder_in_tiles(
    runtime: Runtime, source: Array, order: Array, by_block: bool, time: float
) -> Array:
    (_, length, words), word = source.shape, source.dtype
    target = np.empty_like(source)
    # Copying blocks gains nothing from small tiles; single words need an index each.
    streamed = source.nbytes / 16 if by_block else source.size * 8
    count = tile_count(time, streamed, runtime.workers.threads)
    tiles = [(*tile, slice(None), slice(None))[:2] for tile in split(source.shape[:2], count)]

    def word_indices(part: slice, rows: int) -> Array:
        """Into the tile's rows laid end to end, since each row that is started has a cost."""
        line = order[part] if words == 1 else (order[part, None] * words + np.arange(words)).ravel()
        return line if rows == 1 else (np.arange(rows)[:, None] * (length * words) + line).ravel()

    whole_lines = not by_block and tiles[0][1] == slice(None)
    shared = word_indices(slice(None), -(-len(source) // len(tiles))) if whole_lines else None

    def move(tile: Tile) -> None:
        rows, into = source[tile[0]], target[tile]
        if by_block:
            runtime.run_into(_program("Gather", word), [rows, order[tile[1]]], into)
            return
        indices = word_indices(tile[1], len(rows)) if shared is None else shared[: into.size]
        inputs = [rows.reshape(1, -1), indices[None]]
        runtime.run_into(_program("GatherElements", word), inputs, into, (1, into.size))

    runtime.workers.for_each(move, tiles)
    return target


_INDICES = TypeAdapter(list[Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)]])


def _indices(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if value.ndim != 1 or (value.size and value.dtype.kind not in "iu"):
            raise InvalidTypeError("perm must be a flat list of integers", "perm")
        return value.astype(np.int64, copy=False).view()
    if not isinstance(value, list | tuple | range):
        raise InvalidTypeError("perm must be a list of integers", "perm")
    if len(value) and isinstance(value[0], np.integer):
        return _indices(np.asarray(value))
    return np.array(_INDICES.validate_python(value), np.int64)


Permutation = Annotated[
    Any,
    PlainValidator(_indices),
    WithJsonSchema(
        {"type": "array", "items": {"type": "integer", "minimum": 0}, "uniqueItems": True}
    ),
]


class ShuffleParameters(Parameters):
    axis: Integer = Field(description="The axis to reorder; negative counts from the end.")
    perm: Permutation | None = Field(
        None, description="Position i of the output takes position perm[i]. Drawn if absent."
    )
    seed: Seed | None = Field(None, description="Makes the drawn permutation repeatable.")
    inverse: Boolean = Field(False, description="Undo the shuffle that perm or seed gives.")


def _check_permutation(perm: Array, length: int) -> None:
    if len(perm) != length:
        raise InvalidValueError(f"perm has {len(perm)} indices; the axis has {length}", "perm")
    if length and not 0 <= perm.min() <= perm.max() < length:
        stray = perm[(perm < 0) | (perm >= length)][0]
        raise InvalidValueError(f"perm holds {stray}, outside 0 to {length - 1}", "perm")
    seen = np.zeros(length, bool)
    seen[perm] = True
    if not seen.all():
        raise InvalidValueError(f"perm repeats the index {np.bincount(perm).argmax()}", "perm")


def _plan(tensors: Tensors, parameters: ShuffleParameters) -> Job:
    x, given = tensors["x"], parameters.perm
    if x.dtype.hasobject:
        raise InvalidTypeError("x must hold numbers, not objects or strings", "x")
    if not -x.ndim <= parameters.axis < x.ndim:
        raise InvalidValueError(f"axis is out of range for x of shape {x.shape}", "axis")
    axis = parameters.axis % x.ndim
    length = x.shape[axis]
    facts = {}
    if given is not None:
        _check_permutation(given, length)
    elif parameters.inverse and parameters.seed is None:
        raise InvalidValueError("inverse needs the perm or the seed to undo", "perm")
    else:
        facts["seed"] = seed_or_drawn(parameters.seed)

    def run() -> Results:
        order = perm = np.random.default_rng(facts["seed"]).permutation(length) if facts else given
        assert perm is not None and order is not None
        if parameters.inverse:
            order = np.empty_like(perm)
            order[perm] = np.arange(length)
        return {"output": reorder(x, axis, order), "perm": perm}

    return Job(Cost(WORK_PER_ELEMENT * (x.size + 8 * length), x.nbytes + 8 * length), run, facts)


SHUFFLE_DIM = Operation(
    name="shuffle_dim",
    summary="Reorder one axis of a tensor",
    parameters=ShuffleParameters,
    inputs=(TensorSpec("x", "Any shape and dtype."),),
    outputs=(
        TensorSpec("output", "The shape and dtype of x."),
        TensorSpec("perm", "The permutation that was given or drawn.", np.dtype(np.int64)),
    ),
    planner=_plan,
    example={"x": [[1, 2, 3], [4, 5, 6]], "axis": 1, "perm": [2, 0, 1]},
)


def shuffle_dim(
    x: ArrayLike,
    axis: int,
    perm: Sequence[int] | Array | None = None,
    seed: int | None = None,
    inverse: bool = False,
) -> Array:
    """Give `output[..., i, ...] = x[..., perm[i], ...]` along `axis`."""
    parameters = {"axis": axis, "perm": perm, "seed": seed, "inverse": inverse}
    return SHUFFLE_DIM.call({"x": as_array(x, "x")}, parameters)["output"]
