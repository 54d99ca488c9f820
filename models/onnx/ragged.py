"""Triton's ragged batches, whose graphs take flat inputs and are told where each request ends.

Nothing shows that such a graph keeps requests apart, so each request is a batch of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from tritonclient.grpc.model_config_pb2 import BatchInput, ModelConfig

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import ModelFaultError
from tensorserve.kernels.operation import Results, Tensors
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository.effective_config import overruled

_BATCH_INPUTS: dict[int, Callable[[Array], ArrayLike]] = {
    BatchInput.BATCH_ELEMENT_COUNT: lambda x: [x.size],
    BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT: lambda x: [x.size],
    BatchInput.BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO: lambda x: [0, x.size],
    BatchInput.BATCH_MAX_ELEMENT_COUNT_AS_SHAPE: lambda x: np.zeros(x.size),
    BatchInput.BATCH_ITEM_SHAPE: lambda x: [x.shape[1:]] * len(x),
    BatchInput.BATCH_ITEM_SHAPE_FLATTEN: lambda x: x.shape[1:] * len(x),
}


class Ragged:
    def __init__(self, name: str, config: ModelConfig, session: OnnxSession) -> None:
        self._inputs = inputs = session.inputs
        self._flattened = set()
        for entry in config.input:
            if entry.allow_ragged_batch and entry.name in inputs:
                if config.max_batch_size and entry.dims and inputs[entry.name].shape == (-1,):
                    self._flattened.add(entry.name)
                else:
                    overruled(name, f"makes {entry.name!r} ragged", "it is not a flat batch")
                    entry.allow_ragged_batch = False
        made = {target for entry in config.batch_input for target in entry.target_name}
        for field, targets in ("batch_input", inputs), ("batch_output", session.outputs):
            for entry in list(getattr(config, field)):
                sources = set(entry.source_input) & inputs.keys() - made
                named = len(entry.source_input) == 1 and set(entry.target_name) <= targets.keys()
                if not (sources and named and entry.kind in _BATCH_INPUTS):
                    claim = f"has the {field} {list(entry.target_name)}"
                    overruled(name, claim, "the graph lacks it or its one source_input")
                    getattr(config, field).remove(entry)
        self.supplied = {
            target: (entry.source_input[0], _BATCH_INPUTS[entry.kind])
            for entry in config.batch_input
            for target in entry.target_name
        }
        """The inputs that the server makes, each from one that the client sends."""
        self._scattered = {
            target: entry.source_input[0]
            for entry in config.batch_output
            for target in entry.target_name
        }

    def __bool__(self) -> bool:
        return bool(self._flattened or self.supplied or self._scattered)

    def reshapes(self, entry: Any) -> bool:
        """Whether clients see the shape in this input's or output's entry, and the graph not."""
        is_input = hasattr(entry, "allow_ragged_batch")
        return entry.name in (self._flattened if is_input else self._scattered)

    def feeds(self, tensors: Tensors) -> Tensors:
        made = {
            name: np.array(make(tensors[source]), self._inputs[name].dtype)
            for name, (source, make) in self.supplied.items()
        }
        return {**tensors, **made, **{name: tensors[name].ravel() for name in self._flattened}}

    def results(self, outputs: Results, tensors: Tensors) -> Results:
        for name in self._scattered.keys() & outputs.keys():
            source = self._scattered[name]
            if outputs[name].size != tensors[source].size:
                raise ModelFaultError(f"the model did not give {name} as many elements as {source}")
            outputs[name] = outputs[name].reshape(tensors[source].shape)
        return outputs
