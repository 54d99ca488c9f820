"""Any ONNX model, as an operation."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from tensorserve.kernels.errors import InvalidValueError, ModelError, ModelFaultError
from tensorserve.kernels.operation import UNKNOWN_COST, Batchable, Job, Operation, Results, Tensors
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.onnx.rows import padding
from tensorserve.models.onnx.rows.probe import probe
from tensorserve.models.onnx.rows.screen import screen
from tensorserve.models.onnx.rows.values import UnprovenError
from tensorserve.models.onnx.samples import made_up
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.onnx.signature import Signature
from tensorserve.models.repository.kind import Source
from tensorserve.models.repository.warmup import sample_tensors

logger = logging.getLogger("tensorserve")

_PROBE_SIZES = (1, 7), (1, 32), (1, 224), (1, 16000), (1, 1)
_MOST_BATCHES_TRIED = 64


class OnnxModel:
    def __init__(self, session: OnnxSession, source: Source, runtime: Runtime) -> None:
        self._session = session
        self._signature = signature = Signature(source.name, source.config, session)
        self._outputs = list(signature.outputs)
        session.batched = signature.max_batch_size > 0
        self.classes = {
            name: session.classes[name] for name in self._outputs if name in session.classes
        }
        self.operation = Operation(
            "infer",
            "Run the model",
            Parameters,
            tuple(port.spec for port in signature.inputs.values()),
            tuple(port.spec for port in signature.outputs.values()),
            planner=self._plan,
        )
        where = f"{source.name!r} version {source.version.name}"
        for name, kind in session.left_out.items():
            logger.warning("%s leaves out its output %r: the protocol lacks %s", where, name, kind)

        doubt = self._screen()
        if not any(sample.batch_size for sample in source.config.model_warmup):
            self._try_out(independent=not doubt)
        self.merges = False
        if signature.max_batch_size > 1:
            doubt = doubt or self._probe(source, runtime)
            self.merges = not doubt
            if doubt:
                logger.warning("%s runs each request alone, because %s", where, doubt)
        self._padding = self._try_padding(where) if self.merges else None

    def _try_padding(self, where: str) -> padding.Padding | None:
        specs = {name: self._signature.inputs[name].spec for name in self._signature.required}
        if not padding.takes_sequences(specs):
            return None
        try:
            return padding.try_padding(self._run, self._run_together, specs)
        except UnprovenError as error:
            logger.info("%s merges only sequences of one length, because %s", where, error)
            return None

    def _screen(self) -> str:
        """Why rows may depend on each other, if they may."""
        signature, graph = self._signature, self._session.outline
        if graph is None:
            return "a file in ONNX Runtime's own format cannot be screened"
        if signature.ragged:
            return "its batches are ragged"
        inputs = {name: signature.inputs[name].inner for name in signature.required}
        try:
            screen(graph, inputs, self._outputs)
        except UnprovenError as error:
            return str(error)
        return ""

    def _probe(self, source: Source, runtime: Runtime) -> str:
        signature = self._signature

        def samples() -> Iterator[Tensors]:
            for sample in source.config.model_warmup:
                # A faulty one is reported when it is run as a warm-up.
                with suppress(ModelError, InvalidValueError, KeyError):
                    tensors = sample_tensors(sample, source, runtime)
                    tensors = {name: tensors[name] for name in signature.required}
                    if signature.check(tensors):
                        yield tensors
            specs = {name: signature.inputs[name].spec for name in signature.required}
            yield from made_up(specs, _PROBE_SIZES)

        try:
            probe(self._run, self._run_together, samples(), signature.max_batch_size)
        except UnprovenError as error:
            return str(error)
        return ""

    def _try_out(self, independent: bool) -> None:
        signature, specs = self._signature, dict(self._session.inputs)
        for name in () if signature.ragged else signature.required:
            if (inner := signature.inputs[name].inner) is not None:
                specs[name] = replace(specs[name], shape=inner)
        rows = 0 if signature.ragged else signature.max_batch_size
        if independent and (rows or len(specs) == 1):
            rows = 1  # What fails for one row fails for any number.
        self._session.try_out(specs, range(1, rows + 1) if rows <= _MOST_BATCHES_TRIED else ())

    def _plan(self, tensors: Tensors, parameters: Parameters, runtime: Runtime) -> Job:
        signature, batchable = self._signature, None
        rows = signature.check(tensors)
        # Rows were shown to be independent with the optional inputs left out.
        plain = self.merges and len(tensors) == len(signature.required)
        if plain and all(array.size for array in tensors.values()):
            key = self, *(tensors[name].shape[1:] for name in signature.required)
            batchable = Batchable(key, tensors, rows, signature.max_batch_size, self._run_together)
            if self._padding and (length := padding.paddable_length(tensors)):
                together = partial(self._padding.run_together, self._run_together)
                batchable = batchable._replace(key=self, run_together=together, length=length)
        return Job(UNKNOWN_COST, lambda: self._run(tensors), batchable=batchable)

    def _run(self, tensors: Tensors) -> Results:
        outputs = self._session.run(self._signature.feeds(tensors), self._outputs)
        return self._signature.results(outputs, tensors)

    def _run_together(self, requests: list[Tensors]) -> list[Results]:
        joined = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        ends = list(accumulate((len(next(iter(each.values()))) for each in requests), initial=0))
        results = self._run(joined)
        if any(array.shape[:1] != (ends[-1],) for array in results.values()):
            raise ModelFaultError("an output's first axis is not the batch")
        # A view would hold on to the other callers' results.
        return [
            {name: array[start:end].copy() for name, array in results.items()}
            for start, end in pairwise(ends)
        ]
