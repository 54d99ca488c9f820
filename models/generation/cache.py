"""What a network remembers of its sequences, and moving those between batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.runtime import DeviceTensor, Graph, Program, Runtime, Tensor, to_host

DECODER, ENCODER = 0, 1


class Slot(NamedTuple):
    """Of one of a cache's tensors."""

    side: int
    axis: int
    """Along which its tokens lie."""


@dataclass(frozen=True, eq=False)
class Cache:
    """Each row is padded on the left, to the length of the longest."""

    tensors: Mapping[str, Tensor]
    lengths: Array
    """(rows, 2): the tokens that each row holds of the decoder and of the encoder."""

    def mask(self, side: int, more: int = 0) -> Array:
        lengths = self.lengths[:, side]
        width = lengths.max()
        mask: Array = np.arange(width + more) >= width - lengths[:, None]
        return mask


class Rows(NamedTuple):
    """Some of a cache's rows, in any order and any number of times."""

    cache: Cache
    indices: list[int]


def gather(wanted: Sequence[Rows], slots: Mapping[str, Slot], runtime: Runtime) -> Cache:
    """One cache of all these rows. Nothing is copied if there already is one."""
    parts: list[Rows] = []
    for cache, indices in wanted:
        if parts and parts[-1].cache is cache:
            parts[-1].indices.extend(indices)
        else:
            parts.append(Rows(cache, list(indices)))
    first, indices = parts[0]
    if len(parts) == 1 and indices == list(range(len(first.lengths))):
        return first
    lengths = np.concatenate([cache.lengths[indices] for cache, indices in parts])
    widths = lengths.max(axis=0).tolist()
    tensors: dict[str, Tensor] = {}

    def move(name: str) -> None:
        side, axis = slots[name]
        sources = [(cache.tensors[name], indices) for cache, indices in parts]
        if any(isinstance(tensor, DeviceTensor) for tensor, _ in sources):
            tensors[name] = _gather_on_device(sources, axis, widths[side], runtime)
        else:
            tensors[name] = _gather_on_host(sources, axis, widths[side])

    runtime.workers.for_each(move, list(first.tensors))
    return Cache(tensors, lengths)


_Sources = Sequence[tuple[Tensor, list[int]]]


def _gather_on_host(sources: _Sources, axis: int, width: int) -> Array:
    """In one pass, where a graph takes four."""
    rows = [x[index] for tensor, indices in sources for x in [to_host(tensor)] for index in indices]
    shape = [len(rows), *rows[0].shape]
    shape[axis] = width
    gathered = np.empty(shape, rows[0].dtype)
    for target, row in zip(gathered, rows, strict=True):
        tokens, given = target.swapaxes(0, axis - 1), row.swapaxes(0, axis - 1)[-width:]
        tokens[: -len(given)] = 0
        tokens[-len(given) :] = given
    return gathered


def _gather_on_device(sources: _Sources, axis: int, width: int, runtime: Runtime) -> Tensor:
    def run(program: Program, *inputs: Tensor) -> Tensor:
        return runtime.run_on_device(program, dict(zip(program.inputs, inputs, strict=True)))[0]

    parts = []
    for tensor, indices in sources:
        if indices != list(range(tensor.shape[0])):
            tensor = run(_picking(tensor.dtype), tensor, np.array(indices, np.int64))
        if tensor.shape[axis] != width:
            pads = np.zeros(2 * len(tensor.shape), np.int64)
            pads[axis] = max(0, width - tensor.shape[axis])
            tensor = run(_fitting(tensor.dtype, axis), tensor, np.array([-width], np.int64), pads)
        parts.append(tensor)
    return run(_joining(parts[0].dtype, len(parts)), *parts) if parts[1:] else parts[0]


@lru_cache(maxsize=8)
def _picking(dtype: DType) -> Program:
    graph = Graph()
    return graph.finish(graph.op("Gather", graph.input(dtype), graph.input(np.int64)))


@lru_cache(maxsize=8)
def _fitting(dtype: DType, axis: int) -> Program:
    graph = Graph(store_constants=True)
    tensor, start, pads = graph.input(dtype), graph.input(np.int64), graph.input(np.int64)
    kept = graph.op("Slice", tensor, start, graph.constant([2**31 - 1]), graph.constant([axis]))
    return graph.finish(graph.op("Pad", kept, pads))


@lru_cache(maxsize=128)
def _joining(dtype: DType, count: int) -> Program:
    graph = Graph()
    return graph.finish(graph.concat([graph.input(dtype) for _ in range(count)], 0))
