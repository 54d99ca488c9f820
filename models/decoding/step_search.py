"""Beam search over a step model, whose states and logits stay on its device."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.runtime import DeviceTensor, Graph, Program, Runtime, Tensor
from tensorserve.models.decoding.beam_search import BeamSearchDecoder, BeamState

States = Mapping[str, Tensor]


class StepSearch(BeamSearchDecoder):
    """States are kept as the cell takes them, with batch and beam merged into one axis."""

    def __init__(
        self,
        cell: Callable[[Array, States], tuple[Tensor, States]],
        start_token: int,
        end_token: int,
        beam_size: int,
        unchanging: Collection[str],
        runtime: Runtime,
    ) -> None:
        """The `unchanging` states are the same for all beams of an item, so they never move."""
        super().__init__(cell, start_token, end_token, beam_size)
        self._unchanging, self._own_runtime = unchanging, runtime

    def _runtime(self) -> Runtime:
        return self._own_runtime

    def _spread(self, inits: Mapping[str, Array]) -> States:
        hold = self._own_runtime.to_device
        return {name: hold(np.repeat(x, self.beam_size, 0)) for name, x in inits.items()}

    def _advance(self, inputs: Array, states: BeamState, **kwargs: Any) -> tuple[Tensor, States]:
        return self.cell(inputs.reshape(-1), states.cell_states)

    def _inherit(self, cell_states: States, parents: tuple[Array, Array]) -> States:
        if self.beam_size == 1:
            return cell_states
        items, beams = parents
        rows = (items * self.beam_size + beams).reshape(-1)
        following, resident = dict(cell_states), {}
        for name, x in cell_states.items():
            if name in self._unchanging:
                continue
            if isinstance(x, DeviceTensor):
                resident[name] = x
            else:
                following[name] = x[rows]
        if resident:
            program = _gathering(tuple(x.dtype for x in resident.values()))
            feeds = dict(zip(program.inputs, [rows, *resident.values()], strict=True))
            moved = self._own_runtime.run_on_device(program, feeds)
            following.update(zip(resident, moved, strict=True))
        return following


@lru_cache(maxsize=64)
def _gathering(dtypes: tuple[DType, ...]) -> Program:
    graph = Graph()
    rows = graph.input(np.int64)
    return graph.finish(*(graph.op("Gather", graph.input(dtype), rows) for dtype in dtypes))
