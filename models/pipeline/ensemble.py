"""The inputs and outputs that an ensemble's `config.pbtxt` declares."""

from dataclasses import replace
from typing import Any

from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.arrays import shared_batch
from tensorserve.kernels.errors import InvalidValueError, ModelError, ModelFaultError, excerpt
from tensorserve.kernels.operation import Results, Tensors, TensorSpec
from tensorserve.models.onnx.session import check_tensor, fits
from tensorserve.models.onnx.signature import fixed_part, reshaped
from tensorserve.models.repository.effective_config import DTYPES


class EnsembleSignature:
    def __init__(self, config: ModelConfig) -> None:
        self._max_batch_size = config.max_batch_size = max(0, config.max_batch_size)
        self._outer: dict[str, TensorSpec] = {}
        self.inner_specs: dict[str, TensorSpec] = {}
        """As the steps see them, after any `reshape`."""
        for entry in (*config.input, *config.output):
            self._add(entry)

    def _add(self, entry: Any) -> None:
        batch = (-1,) * bool(self._max_batch_size)
        outer = (*batch, *entry.dims)
        inner = (*batch, *entry.reshape.shape) if entry.HasField("reshape") else outer
        if entry.data_type not in DTYPES or fixed_part(outer) != fixed_part(inner):
            raise ModelError(
                f"{excerpt(entry.name)} needs a data_type, and dims that fit its reshape"
            )
        self._outer[entry.name] = spec = TensorSpec(entry.name, "", DTYPES[entry.data_type], outer)
        self.inner_specs[entry.name] = replace(spec, shape=inner)

    def outer_spec(self, spec: TensorSpec) -> TensorSpec:
        return replace(spec, shape=self._outer[spec.name].shape)

    def inward(self, tensors: Tensors) -> Tensors:
        for name, array in tensors.items():
            check_tensor(self._outer[name], array)
        if tensors and (most := self._max_batch_size):
            rows = shared_batch([array.shape for array in tensors.values()], "inputs")
            if rows > most:
                raise InvalidValueError(f"the batch of {rows} is over the max_batch_size of {most}")
        return {
            name: reshaped(array, self._outer[name].shape, self.inner_specs[name].shape)
            for name, array in tensors.items()
        }

    def outward(self, results: Results) -> Results:
        for name, array in results.items():
            inner, outer = self.inner_specs[name].shape, self._outer[name].shape
            if inner == outer:
                continue
            if not fits(array.shape, inner):
                raise ModelFaultError(
                    f"{name} has the shape {list(array.shape)}, but its reshape is {list(inner)}"
                )
            results[name] = reshaped(array, inner, outer)
        return results
