"""What a transport contributes to a request: how it is read, and how its reply is written."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any, Generic, NamedTuple, TypeVar

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import Finished, Job, Operation, Results

Reply = TypeVar("Reply")


class Call(NamedTuple):
    operation: Operation[Any]
    tensors: dict[str, Array]
    parameters: dict[str, Any]
    timeout: float = 0
    """Seconds, where the message itself asks for a deadline."""
    priority: int = 0


class Codec(ABC, Generic[Reply]):
    reading_work: float
    """The most that `read` may take, in the units of a job's work."""

    @abstractmethod
    def read(self) -> Call: ...

    @abstractmethod
    def expect(self, result_bytes: int) -> float:
        """Refuse results that could not be written, or give the work of writing them."""

    @abstractmethod
    def write(self, job: Job, results: Results) -> Reply: ...

    def write_stream(self, job: Job, length: int | None, pieces: AsyncGenerator[Results]) -> Reply:
        """Nothing runs until the first piece is asked for."""
        raise InvalidValueError(
            "this call gives one reply; a stream needs /v1 or gRPC's ModelStreamInfer", "stream"
        )


class InProcess(Codec[Finished]):
    """For a caller that has the tensors at hand, and wants them back as they are."""

    reading_work = 0

    def __init__(self, call: Call) -> None:
        self._call = call

    def read(self) -> Call:
        return self._call

    def expect(self, result_bytes: int) -> float:
        return 0

    def write(self, job: Job, results: Results) -> Finished:
        return Finished(results, job.scalars)
