"""Moving the entries of one axis, by whichever of three lowerings suits their size."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType, contiguous
from tensorserve.kernels.runtime import Graph, Program, Runtime, costs
from tensorserve.kernels.runtime.costs import shuffle as tuned
from tensorserve.kernels.runtime.tiles import Effort, Run, choose_run, split, tile_count

_WORDS = {np.dtype(name).itemsize: np.dtype(name) for name in ("f8", "f4", "f2", "u1")}
"""Bits are moved, never computed on, so any dtype can travel as these."""


class _Tile(NamedTuple):
    rows: slice = slice(None)
    entries: slice = slice(None)
    """Of the axis that is reordered."""


@cache
def gather_program(operator: str, word: DType) -> Program:
    graph = Graph()
    return graph.finish(graph.op(operator, graph.input(word), graph.input(np.int64), axis=1))


@cache
def transposing_program(word: DType) -> Program:
    graph = Graph()
    columns = graph.op("Transpose", graph.input(word))
    return graph.finish(graph.op("Transpose", graph.op("Gather", columns, graph.input(np.int64))))


def word_indices(order: Array, source: Array, rows: int) -> Array:
    """Into so many rows laid end to end, since each row that is started has a cost."""
    _, length, words = source.shape
    line = order if words == 1 else (order[:, None] * words + np.arange(words)).ravel()
    return line if rows == 1 else (np.arange(rows)[:, None] * (length * words) + line).ravel()


def _reinterpret(array: Array, dtype: DType) -> Array:
    """By way of bytes, since NumPy refuses a smaller size that does not divide the larger."""
    return array.reshape(-1).view(np.uint8).view(dtype)


def runtime_for(x: Array, runtime: Runtime) -> Runtime:
    """A GPU may flush what looks like a tiny float, so it moves only real ones, as they are."""
    return runtime.computing(x.dtype) if x.size <= runtime.target.max_elements else runtime.host


def reorder(x: Array, axis: int, order: Array, runtime: Runtime) -> Array:
    """`numpy.take` for a valid int64 permutation."""
    if not x.nbytes:
        return np.empty(x.shape, x.dtype)
    block = math.prod(x.shape[axis + 1 :]) * x.itemsize
    runtime = runtime_for(x, runtime)
    word = _WORDS[math.gcd(block, 8, 8 if runtime.target.tiled else x.itemsize)]
    words = block // word.itemsize
    source = contiguous(_reinterpret(contiguous(x), word)).reshape(-1, len(order), words)
    by_block = words >= tuned.GATHER_MIN_WORDS or source.size // words <= tuned.FEW_BLOCKS
    time = moving_time(source, by_block)
    run = Run.WHOLE
    if runtime.target.tiled:
        run = choose_run(Effort(time, fits=by_block), runtime.target.threads)
    if run is not Run.TILED:
        [moved] = runtime.run(
            gather_program("Gather", word), source, order, threaded=run is Run.THREADED
        )
    elif not by_block and _is_worth_transposing(source):
        moved = _reorder_transposed(runtime, source, order)
    else:
        moved = _reorder_in_tiles(runtime, source, order, by_block, time)
    return _reinterpret(moved, x.dtype).reshape(x.shape)


def moving_time(source: Array, by_block: bool) -> float:
    if not by_block:
        return source.size * tuned.GATHER_WORD
    blocks: int = source.size // source.shape[-1]
    return source.nbytes * tuned.GATHER_BYTE + blocks * tuned.GATHER_BLOCK


def _reorder_in_tiles(
    runtime: Runtime, source: Array, order: Array, by_block: bool, time: float
) -> Array:
    word, target = source.dtype, np.empty_like(source)
    # Single words need an index each.
    streamed = source.nbytes * tuned.STREAMED_BLOCK_SHARE if by_block else source.size * 8
    count = tile_count(time, streamed, runtime.target.threads)
    tiles = [_Tile(*tile) for tile in split(source.shape[:2], count)]

    whole_lines = not by_block and tiles[0].entries == slice(None)
    shared = word_indices(order, source, -(-len(source) // len(tiles))) if whole_lines else None

    def move(tile: _Tile) -> None:
        rows, into = source[tile.rows], target[tile]
        if by_block:
            runtime.run_into(gather_program("Gather", word), [rows, order[tile.entries]], into)
            return
        if shared is None:
            indices = word_indices(order[tile.entries], source, len(rows))
        else:
            indices = shared[: into.size]
        inputs = [rows.reshape(1, -1), indices[None]]
        runtime.run_into(gather_program("GatherElements", word), inputs, into, (1, into.size))

    runtime.workers.for_each(move, tiles)
    return target


def _is_worth_transposing(source: Array) -> bool:
    rows_in_a_tile = min(len(source), costs.TILE_BYTES // source[0].nbytes)
    narrow = source.itemsize <= tuned.NARROW_WORD_BYTES
    return narrow and rows_in_a_tile >= 2 * tuned.TRANSPOSED_ROWS


def _reorder_transposed(runtime: Runtime, source: Array, order: Array) -> Array:
    """Narrow words go many to a register, so two transposes around a move of blocks are quicker."""
    target, program = np.empty_like(source), transposing_program(source.dtype)
    time = tuned.TRANSPOSED_BYTE * source.nbytes
    count = tile_count(time, 2 * source.nbytes, runtime.target.threads)
    # An odd multiple, since columns a power of two apart would evict each other from the cache.
    step = (-(-len(source) // (count * tuned.TRANSPOSED_ROWS)) | 1) * tuned.TRANSPOSED_ROWS
    joinable = tuned.TRANSPOSED_ROWS if source[0].size < tuned.SHORT_ROW_WORDS else 1
    indices = word_indices(order, source, joinable)

    def move(start: int) -> None:
        rows, into = source[start : start + step], target[start : start + step]
        lines = rows.reshape(len(rows) // math.gcd(len(rows), joinable), -1)
        runtime.run_into(program, [lines, indices[: lines.shape[1]]], into, lines.shape)

    runtime.workers.for_each(move, range(0, len(source), step))
    return target
