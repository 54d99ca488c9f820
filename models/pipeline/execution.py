"""Running a pipeline: each step starts as soon as its inputs exist."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorserve.kernels.budget import claim_memory
from tensorserve.kernels.errors import ModelFaultError, NotFoundError, TensorserveError
from tensorserve.kernels.operation import CallModel, Finished, ModelCall, Tensors
from tensorserve.models.pipeline.definition import Definition


class Pipeline:
    def __init__(
        self, definition: Definition, stored: Tensors, step_parameters: Mapping[int, list[str]]
    ) -> None:
        self._definition, self._stored, self._step_parameters = definition, stored, step_parameters
        steps = definition.steps
        self._made = {name for step in steps for name in step.outputs.values()}
        self._needs = [self._made.intersection(step.inputs.values()) for step in steps]
        self._uses = Counter(
            [*definition.outputs, *(name for each in self._needs for name in each)]
        )

    async def run(self, given: Tensors, parameters: Mapping[str, Any], call: CallModel) -> Finished:
        definition = self._definition
        tensors, uses = {**self._stored, **given}, self._uses.copy()
        scalars: dict[str, int] = {}
        waiting = list(range(len(definition.steps)))

        def take_ready() -> list[int]:
            ready = [index for index in waiting if self._needs[index] <= tensors.keys()]
            waiting[:] = [index for index in waiting if index not in ready]
            return ready

        async def follow(ready: list[int]) -> None:
            """A chain stays in one task. Only where it forks do its branches get their own."""
            while len(ready) == 1:
                [index] = ready
                step = definition.steps[index]
                finished = await self._run_step(index, tensors, parameters, call)
                for name in self._needs[index]:
                    uses[name] -= 1
                    if not uses[name]:
                        del tensors[name]
                tensors.update({name: x for name, x in finished.results.items() if uses[name]})
                claim_memory(sum(tensors[name].nbytes for name in self._made & tensors.keys()))
                if not set(step.outputs.values()).isdisjoint(definition.outputs):
                    scalars.update(finished.scalars)
                ready = take_ready()
            if ready:
                async with asyncio.TaskGroup() as branches:
                    for index in ready:
                        branches.create_task(follow([index]))

        try:
            await follow(take_ready())
        except ExceptionGroup as failures:
            raise _first(failures) from None
        return Finished({name: tensors[name] for name in definition.outputs}, scalars)

    async def _run_step(
        self, index: int, tensors: Tensors, parameters: Mapping[str, Any], call: CallModel
    ) -> Finished:
        """Gives the results under the pipeline's names."""
        step = self._definition.steps[index]
        own = {
            name: parameters[name] for name in self._step_parameters[index] if name in parameters
        }
        inputs = {
            name: tensors[source] for name, source in step.inputs.items() if source in tensors
        }
        try:
            results, scalars = await call(
                ModelCall(step.model, step.version_name, step.task, inputs, step.parameters | own)
            )
            offered = {
                name: np.array([value], np.int64) for name, value in scalars.items()
            } | results
            for name in step.outputs.keys() - offered.keys():
                raise NotFoundError(f"it gave no {name}")
        except NotFoundError as error:
            # The model was there when the pipeline loaded, so this is not the caller's doing.
            raise ModelFaultError(f"{self._definition.label(index)}: {error}") from None
        except TensorserveError as error:
            error.args = (f"{self._definition.label(index)}: {error}",)
            error.field = step.inputs.get(error.field or "", error.field)
            raise
        return Finished({name: offered[source] for source, name in step.outputs.items()}, scalars)


def _first(failure: Exception) -> Exception:
    return _first(failure.exceptions[0]) if isinstance(failure, ExceptionGroup) else failure
