"""A user's ONNX file: its signature, checks against it, and runs."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.errors import (
    InvalidTypeError,
    InvalidValueError,
    ModelError,
    ModelFaultError,
)
from tensorserve.kernels.operation import Results, Tensors, TensorSpec
from tensorserve.kernels.runtime import GraphError, Runtime, Tensor
from tensorserve.models.onnx.blame import Cause, Failure, diagnose
from tensorserve.models.onnx.graph import outline, read_graph, unzip_maps
from tensorserve.models.onnx.samples import made_up

Feeds = Mapping[str, Tensor]

_CARRIED = re.compile(
    r"(optional\()?tensor\((bool|u?int(?:8|16|32|64)|b?float16|float|double|string)\)\)?"
)
_TRIAL_SIZES = (1, 1), (1, 8), (8, 8), (1, 32), (1, 224), (1, 16000), (16000, 1)
_REMEMBERED_SHAPES = 1024


def check_tensor(spec: TensorSpec, array: Array, any_shape: bool = False) -> None:
    name = spec.name
    if array.dtype != spec.dtype:
        raise InvalidTypeError(f"{name} must have dtype {spec.dtype}, not {array.dtype}", name)
    # Triton has no scalars, so its clients send one element.
    if not (any_shape or fits(array.shape, spec.shape) or (not spec.shape and array.size == 1)):
        raise InvalidValueError(
            f"{name} must have the shape {list(spec.shape)}, not {list(array.shape)}", name
        )


def fits(shape: Shape, wanted: Shape) -> bool:
    return len(shape) == len(wanted) and all(
        each in (-1, size) for each, size in zip(wanted, shape, strict=True)
    )


def _nothing(spec: TensorSpec) -> Array:
    return np.empty([0] * max(1, len(spec.shape)), spec.dtype)


class OnnxSession:
    def __init__(
        self, path: Path, runtime: Runtime, adapt: Callable[[ModelProto], list[str]] | None = None
    ) -> None:
        """`adapt` may add inputs with defaults that leave the graph as it was. It names them."""
        if not path.is_file():
            raise ModelError(f"it has no {path.name}")
        model = read_graph(path)
        self.classes = unzip_maps(model.graph) if model else {}
        """Of each output that the file gives as maps from class to probability."""
        self.added_inputs = adapt(model) if adapt and model else []
        changed = deepcopy(model) if self.classes or self.added_inputs else None
        self.outline = outline(model) if model else None
        """The graph without its weights. None for ONNX Runtime's own format."""
        del model
        self._folder = path.parent
        try:
            self._session = session = runtime.load_model(path, changed)
        except GraphError as error:
            raise ModelError(f"cannot load {path.name}: {self._without_paths(error)}") from None

        graph = self.outline.graph if self.outline else None
        declared = (*graph.input, *graph.output) if graph else ()
        scalars = {each.name for each in declared if each.type.tensor_type.HasField("shape")}
        arguments = *session.inputs, *session.defaulted_inputs, *session.outputs
        self.unranked = {each.name for each in arguments if not each.shape} - scalars
        """ONNX Runtime reports an unknown rank as it does a scalar."""
        for each in session.inputs:
            if not _CARRIED.fullmatch(each.type) and not each.type.startswith("optional"):
                raise ModelError(f"{each.name} has the type {each.type}, which the protocol lacks")
        self.inputs = self._specs(each for each in session.inputs if "optional" not in each.type)
        self.optional_inputs = self._specs(
            (each for each in session.inputs if "optional" in each.type), required=False
        )
        own = (each for each in session.defaulted_inputs if each.name not in self.added_inputs)
        self.defaulted_inputs = self._specs(own, required=False)
        self.outputs = self._specs(session.outputs)
        self.left_out = {
            each.name: each.type for each in session.outputs if each.name not in self.outputs
        }
        """The outputs that the protocol cannot carry, and their types."""
        if not self.outputs:
            types = ", ".join(f"{name} is {kind}" for name, kind in self.left_out.items())
            raise ModelError(f"the protocol can carry none of its outputs: {types}")
        self.batched = False
        """Whether its owner has declared that it takes any number of rows."""
        self._shapes_that_ran: set[Hashable] = set()

    def _specs(self, arguments: Iterable[Any], required: bool = True) -> dict[str, TensorSpec]:
        specs = {}
        for each in arguments:
            if carried := _CARRIED.fullmatch(each.type):
                element = TensorProto.DataType.Value(carried[2].upper())
                shape = tuple(size if isinstance(size, int) else -1 for size in each.shape)
                specs[each.name] = TensorSpec(
                    each.name,
                    "",
                    helper.tensor_dtype_to_np_dtype(element),
                    (-1,) if each.name in self.unranked else shape,
                    required,
                )
        return specs

    def check(self, name: str, array: Array) -> None:
        check_tensor(self.inputs[name], array, name in self.unranked)

    def run(self, tensors: Tensors, outputs: Sequence[str] | None = None) -> Results:
        """An optional output that has no value is given as an empty tensor."""
        return self._run(self._session.run, tensors, outputs)

    def run_resident(self, tensors: Feeds, resident: Collection[str]) -> dict[str, Tensor]:
        """The `resident` outputs stay on the device, to be fed to a later run."""
        return self._run(
            lambda feeds, names: self._session.run_resident(feeds, resident, names), tensors, None
        )

    def _run(
        self,
        run: Callable[[Feeds, Sequence[str]], dict[str, Any]],
        tensors: Feeds,
        outputs: Sequence[str] | None,
    ) -> dict[str, Any]:
        names = outputs or list(self.outputs)
        try:
            results = run(tensors, names)
        except GraphError as error:
            raise self._blame(tensors, error) from None
        if len(self._shapes_that_ran) < _REMEMBERED_SHAPES:
            self._shapes_that_ran.add(self._shapes(tensors))
        if len(results) < len(names):
            return {name: results.get(name, _nothing(self.outputs[name])) for name in names}
        return results

    def _blame(self, tensors: Feeds, error: GraphError) -> InvalidValueError | ModelFaultError:
        """The caller is at fault only where there is evidence that another input would do."""
        cause, reason = self._diagnose(tensors, error).cause, self._without_paths(error)
        if cause is Cause.SHAPES:
            ran = self._shapes_that_ran
            others_ran = bool(ran) and self._shapes(tensors) not in ran
            empty = any(0 in each.shape for each in tensors.values())
            if others_ran or empty or self._named_sizes_disagree(tensors):
                cause = Cause.VALUES
        if cause is Cause.VALUES:
            return InvalidValueError(f"the model failed on this input: {reason}")
        return ModelFaultError(f"the model failed on a valid input: {reason}")

    def try_out(
        self, specs: Mapping[str, TensorSpec] | None = None, batches: Sequence[int] = ()
    ) -> None:
        """Run on made-up inputs, which many models rightly refuse. Raise if it can run on none.

        `batches` are all the lengths of the first axis that could matter, where that is known.
        """
        specs = self.inputs if specs is None else specs
        variable = {
            axis for spec in specs.values() for axis, size in enumerate(spec.shape) if size < 0
        }
        exhaustive = variable <= ({0} if batches else set()) and not self.unranked & specs.keys()
        sizes = [(rows, 1) for rows in batches] if exhaustive and batches else _TRIAL_SIZES
        reasons: list[str] = []
        for tensors in made_up(specs, sizes):
            try:
                self._session.run(tensors, list(self.outputs))
            except MemoryError:
                if not reasons:
                    raise
                return
            except GraphError as error:
                cause, always_reached = self._diagnose(tensors, error)
                hopeless = always_reached and cause <= (Cause.SHAPES if exhaustive else Cause.GRAPH)
                reasons.append(self._without_paths(error) if hopeless else "")
            else:
                self._shapes_that_ran.add(self._shapes(tensors))
                return
        if all(reasons) and (not exhaustive or not variable or len(reasons) == len(sizes)):
            raise ModelError(f"it cannot run on any input: {reasons[0]}")

    def _diagnose(self, tensors: Feeds, error: GraphError) -> Failure:
        return diagnose(self.outline.graph if self.outline else None, tensors, str(error))

    def _shapes(self, tensors: Feeds) -> Hashable:
        return frozenset([(name, x.shape[self.batched :]) for name, x in tensors.items()])

    def _named_sizes_disagree(self, tensors: Feeds) -> bool:
        named = {
            (name, size)
            for each in self._session.inputs
            if each.name in tensors
            for name, size in zip(each.shape, tensors[each.name].shape, strict=False)
            if isinstance(name, str)
        }
        return len(named) > len(dict(named))

    def _without_paths(self, error: Exception) -> str:
        return str(error).replace(f"{self._folder.resolve()}/", "").replace(f"{self._folder}/", "")
