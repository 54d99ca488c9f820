"""One declaration of an operation, from which Python, /v1, /v2 and the web page all work."""

from collections.abc import Awaitable, Callable, Generator, Hashable, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.errors import InvalidValueError, LimitError, excerpt
from tensorserve.kernels.inference_mode import track
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime, get_runtime

P = TypeVar("P", bound=Parameters)
Tensors = Mapping[str, Array]
Results = dict[str, Array]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    description: str
    dtype: DType | None = None
    """The type that bare numbers take; None where any will do."""
    shape: Shape = (-1,)
    """For metadata; -1 is a variable dimension."""
    required: bool = True
    group: Literal["list", "dict"] | None = None
    """Set when this stands for any number of tensors, in order or by name."""
    members: tuple["TensorSpec", ...] = ()
    """The tensors of a `dict` group."""
    audio: bool = False
    any_float: bool = False
    """Whether the other float types will do as well as `dtype`."""

    @property
    def holds_strings(self) -> bool:
        return self.dtype is not None and self.dtype.hasobject


class Cost(NamedTuple):
    work: float
    """Floating-point operations, with memory traffic counted at the same rate."""
    result_bytes: int
    scratch_bytes: int = 0
    device_bytes: int = 0
    """What it holds at once on a device that has memory of its own. It is never a guess."""
    guessed: bool = False
    """Whether the work and the host's memory are unknown until it has run. Neither refuses."""


UNKNOWN_COST = Cost(0, 0, guessed=True)
WORK_PER_ELEMENT = 100
"""Operations that a core could do in the time it takes to move one element through a kernel."""
BRIEF_WORK = 1e8
"""About a millisecond: less than it is worth handing to another thread."""


class Stream(NamedTuple):
    pieces: Generator[Results, None, None]
    length: int | None = None
    """Of all pieces joined, where that is known beforehand."""


class Batchable(NamedTuple):
    """How a job can share a run with others."""

    key: Hashable
    """Equal for jobs that may be joined."""
    tensors: Tensors
    rows: int
    max_rows: int
    run_together: Callable[[list[Tensors]], list[Results]]
    length: int = 0
    """Of its sequences, where those of different lengths are joined by padding."""


class Listener(Protocol):
    """Hears, on any thread, from work that its model schedules. Neither call blocks or raises."""

    def piece(self, results: Results) -> None:
        """Only where the job is a stream."""

    def done(self, outcome: Results | Exception) -> None:
        """Exactly once, also after a cancellation, and when the work holds no more memory."""


class ModelCall(NamedTuple):
    model: str
    version: str | None
    task: str | None
    tensors: Results
    parameters: dict[str, Any]


class Finished(NamedTuple):
    results: Results
    scalars: Mapping[str, int]


CallModel = Callable[[ModelCall], Awaitable[Finished]]


class Job(NamedTuple):
    """A validated request whose cost is known and for which nothing is allocated yet."""

    cost: Cost
    run: Callable[[], Results]
    scalars: Mapping[str, int] = {}
    """What is known of the result beforehand, such as its seed or sample rate."""
    stream: Callable[[], Stream] | None = None
    """Set when the caller asked for the result in pieces; `cost` is then that of one piece."""
    batchable: Batchable | None = None
    enqueue: Callable[[Listener], None] | None = None
    """For a model whose requests join and leave its runs: a server calls this in place of `run`
    or `stream`. It returns at once, and the work keeps the cancellation and budget then current."""
    compose: Callable[[CallModel], Awaitable[Finished]] | None = None
    """For a job that consists of calls to served models: a server awaits this in place of `run`."""


@dataclass(frozen=True)
class Declaration(Generic[P]):
    """What an operation takes and gives. It can be documented without loading any model."""

    name: str
    summary: str
    parameters: type[P]
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    example: Mapping[str, Any] = field(default_factory=dict)
    """A working /v1 request."""
    reports: tuple[str, ...] = ()
    """The scalars of a job that a response holds beside its tensors."""

    @cached_property
    def named_inputs(self) -> dict[str, TensorSpec]:
        """With each group's members in its place."""
        return {each.name: each for spec in self.inputs for each in spec.members or [spec]}

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return (*(spec.name for spec in self.outputs), *self.reports)

    @cached_property
    def takes_strings(self) -> bool:
        return any(spec.holds_strings for spec in self.named_inputs.values())

    @cached_property
    def gives_strings(self) -> bool:
        return any(spec.holds_strings for spec in self.outputs)

    @cached_property
    def parameter_types(self) -> dict[str, set[str]]:
        """The JSON types that each parameter takes."""
        return {
            name: {option["type"] for option in schema.get("anyOf", [schema])}
            for name, schema in self.parameters.model_json_schema()["properties"].items()
        }

    def planned_by(self, planner: Callable[[Tensors, P, Runtime], Job]) -> "Operation[P]":
        declared = {each.name: getattr(self, each.name) for each in fields(Declaration)}
        return Operation(**declared, planner=planner)


@dataclass(frozen=True)
class Operation(Declaration[P]):
    planner: Callable[[Tensors, P, Runtime], Job] = field(kw_only=True)
    planning_work: Callable[[Tensors], float] = field(default=lambda tensors: 0, kw_only=True)
    """The most that `planner` itself may cost, in the units of `Cost.work`."""

    def plan(self, tensors: Tensors, values: Mapping[str, Any], runtime: Runtime) -> Job:
        parameters = self.parameters.check(values)
        self._check_names(tensors)
        job = self.planner(tensors, parameters, runtime)
        if job.cost.guessed:
            return job
        config, result, scratch = runtime.config, job.cost.result_bytes, job.cost.scratch_bytes
        if result > config.max_result_bytes:
            raise LimitError(
                "the result's size in bytes", result, "max_result_bytes", config.max_result_bytes
            )
        if scratch > config.max_intermediate_bytes:
            raise LimitError(
                "the working memory in bytes",
                scratch,
                "max_intermediate_bytes",
                config.max_intermediate_bytes,
            )
        return job

    def call(
        self, tensors: Tensors, values: Mapping[str, Any], runtime: Runtime | None = None
    ) -> Results:
        """Plan and run at once, as the Python interface does."""
        results = self.plan(tensors, values, runtime or get_runtime()).run()
        for array in results.values():
            track(array)
        return results

    def _check_names(self, tensors: Tensors) -> None:
        if self.inputs and self.inputs[0].group:
            return
        names = self.named_inputs
        if tensors.keys() == names.keys():
            return
        for name in tensors:
            if name not in names:
                raise InvalidValueError(
                    f"unknown input {excerpt(name)}; {self.name} takes: {', '.join(names)}",
                    name[:80],
                )
        for spec in self.inputs:
            if spec.required and spec.name not in tensors:
                raise InvalidValueError(f"the input {spec.name} is missing", spec.name)
