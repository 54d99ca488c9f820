"""What clients send and get: a graph's inputs and outputs, as its configuration presents them."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from tensorserve.kernels.arrays import Array, Shape, shared_batch
from tensorserve.kernels.errors import InvalidValueError, ModelFaultError
from tensorserve.kernels.operation import Results, Tensors, TensorSpec
from tensorserve.models.onnx.ragged import Ragged
from tensorserve.models.onnx.session import OnnxSession, check_tensor, fits
from tensorserve.models.repository.effective_config import DATA_TYPES, overruled


class Port(NamedTuple):
    spec: TensorSpec
    """As clients see it."""
    inner: Shape | None
    """As the graph does. None where neither it nor the configuration gives a rank."""


class Signature:
    """Corrects `config` where it contradicts the graph."""

    def __init__(self, name: str, config: ModelConfig, session: OnnxSession) -> None:
        self._name, self._session = name, session
        if config.max_batch_size < 0:
            overruled(name, "has a negative max_batch_size", "it is taken as 0")
            config.max_batch_size = 0
        self._batch: Shape = (-1,) if config.max_batch_size else ()
        offered = session.inputs | session.optional_inputs | session.defaulted_inputs
        listed = self._entries(config.input, offered, "input")
        wanted = self._entries(config.output, session.outputs, "output")
        self.ragged = Ragged(name, config, session)
        # Some exporters make every weight an input with a default.
        hidden = session.defaulted_inputs.keys() - listed.keys() if listed else set()
        self.inputs = {
            each: self._port(spec, listed.get(each))
            for each, spec in offered.items()
            if each not in hidden and each not in self.ragged.supplied
        }
        self.outputs = {
            each: self._port(session.outputs[each], wanted.get(each))
            for each in wanted or session.outputs
        }
        self.required = [each for each, port in self.inputs.items() if port.spec.required]
        self._limit_batch(config)
        self.max_batch_size: int = config.max_batch_size
        for ports, entries in (self.inputs, listed), (self.outputs, wanted):
            for each in entries.keys() & ports.keys():
                self._correct(entries[each], ports[each])
        self._reshaped_inputs, self._reshaped_outputs = (
            {
                each: (port.spec.shape, port.inner)
                for each, port in ports.items()
                if port.inner is not None and port.inner != port.spec.shape
            }
            for ports in (self.inputs, self.outputs)
        )

    def check(self, tensors: Tensors) -> int:
        """Gives the rows of a model that has a batch, and otherwise 0."""
        for name, array in tensors.items():
            spec, inner = self.inputs[name]
            check_tensor(spec, array, any_shape=inner is None)
        if not self.max_batch_size or not self.required:
            return 0
        rows = shared_batch([tensors[name].shape for name in self.required], "inputs")
        if rows > self.max_batch_size:
            raise InvalidValueError(
                f"the batch of {rows} is over the model's max_batch_size of {self.max_batch_size}"
            )
        return rows

    def feeds(self, tensors: Tensors) -> Tensors:
        feeds = dict(tensors)
        for name, (outer, inner) in self._reshaped_inputs.items():
            if name in feeds:
                feeds[name] = reshaped(feeds[name], outer, inner)
        return self.ragged.feeds(feeds) if self.ragged else feeds

    def results(self, outputs: Results, tensors: Tensors) -> Results:
        for name, (outer, inner) in self._reshaped_outputs.items():
            if not fits(outputs[name].shape, inner):
                raise ModelFaultError(
                    f"the model gave {name} the shape {list(outputs[name].shape)}, "
                    f"but its configuration reshapes {list(inner)}"
                )
            outputs[name] = reshaped(outputs[name], inner, outer)
        return self.ragged.results(outputs, tensors) if self.ragged else outputs

    def _entries(self, entries: Any, specs: dict[str, TensorSpec], side: str) -> dict[str, Any]:
        for entry in entries:
            if entry.name not in specs:
                fact = f"the graph's {side}s are {list(specs)[:20]}"
                overruled(self._name, f"has the {side} {entry.name!r}", fact)
        return {entry.name: entry for entry in entries if entry.name in specs}

    def _port(self, spec: TensorSpec, entry: Any) -> Port:
        own = Port(spec, None if spec.name in self._session.unranked else spec.shape)
        if entry is None or not entry.dims:
            return own
        outer = inner = (*self._batch, *entry.dims)
        if self.ragged.reshapes(entry):
            return Port(replace(spec, shape=outer), outer)
        if entry.HasField("reshape"):
            inner = (*self._batch, *entry.reshape.shape)
        elif own.inner == () and outer == (1,):
            inner = ()
        merged = _merged(inner, inner if own.inner is None else own.inner)
        if merged is None or min(*outer, *inner) < -1 or fixed_part(outer) != fixed_part(inner):
            shapes = f"{list(outer)}" + f", reshaped to {list(inner)}" * (inner != outer)
            claim = f"gives {spec.name!r} the shape {shapes}"
            overruled(self._name, claim, f"the graph has {list(spec.shape)}")
            return own
        return Port(replace(spec, shape=_filled(outer, merged, inner)), merged)

    def _limit_batch(self, config: ModelConfig) -> None:
        specs = [self.inputs[name].spec for name in self.required]
        fixed = next((spec for spec in specs if spec.shape[:1] != (-1,)), None)
        if not config.max_batch_size or not fixed:
            return
        limit = int(all(spec.shape[:1] == (1,) for spec in specs))
        if limit != config.max_batch_size:
            fact = f"the graph fixes the shape of {fixed.name!r} at {list(fixed.shape)}"
            claim = f"has a max_batch_size of {config.max_batch_size}"
            overruled(self._name, claim, f"{fact}, so it is {limit}")
            config.max_batch_size = limit
        for sample in () if limit else config.model_warmup:
            for each in sample.inputs.values():
                each.dims.insert(0, sample.batch_size)

    def _correct(self, entry: Any, port: Port) -> None:
        spec, inner = port
        actual = DATA_TYPES[spec.dtype]  # type: ignore[index]
        if entry.data_type not in (0, actual):
            given = DataType.Name(entry.data_type) if entry.data_type in DataType.values() else "?"
            claim = f"gives {spec.name!r} the type {given}"
            overruled(self._name, claim, f"the graph has {DataType.Name(actual)}")
        if getattr(entry, "optional", False) and spec.required:
            overruled(self._name, f"makes {spec.name!r} optional", "the graph needs it")
        for flag in ("is_shape_tensor", "is_non_linear_format_io"):
            if getattr(entry, flag):
                overruled(self._name, f"sets {flag} on {spec.name!r}", "that is for TensorRT")
                entry.ClearField(flag)
        entry.ClearField("reshape")
        if inner is not None and inner != spec.shape:
            entry.reshape.SetInParent()
            entry.reshape.shape.extend(inner[self.max_batch_size > 0 :])


def _merged(a: Shape, b: Shape) -> Shape | None:
    """The shape that both allow."""
    merged = tuple(map(max, a, b))
    return merged if fits(merged, a) and fits(merged, b) else None


def fixed_part(shape: Shape) -> tuple[int, int]:
    """Equal for two shapes if one can be reshaped to the other."""
    return shape.count(-1), math.prod(size for size in shape if size != -1)


def _filled(target: Shape, actual: Iterable[int], source: Shape) -> Shape:
    """As in Triton, the variable sizes of a reshape carry over in their order."""
    variable = (size for size, declared in zip(actual, source, strict=True) if declared == -1)
    return tuple(next(variable) if size == -1 else size for size in target)


def reshaped(array: Array, source: Shape, target: Shape) -> Array:
    return array.reshape(_filled(target, array.shape, source))
