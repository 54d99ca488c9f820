"""Inference mode: results made inside it become read-only when it ends."""

import functools
import inspect
import weakref
from collections.abc import Callable, Generator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast, overload

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidTypeError

Function = TypeVar("Function", bound=Callable[..., Any])
_Results = dict[int, "weakref.ref[Array]"]


class _Block(NamedTuple):
    results: _Results | None
    """None where the mode is off. Weak, so that a long block keeps no result alive."""
    outer: "_Block"


_OUTSIDE = _Block(None, cast(_Block, None))
_block: ContextVar[_Block] = ContextVar("inference_block", default=_OUTSIDE)


class InferenceMode:
    """A context manager and decorator. It holds no state, so threads and tasks may share one."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        outer = _block.get()
        results = None
        if self.enabled:
            results = {} if outer.results is None else outer.results
        _block.set(_Block(results, outer))

    def __exit__(self, *exception: object) -> None:
        results, outer = _block.get()
        _block.set(outer)
        if results and results is not outer.results:
            for reference in list(results.values()):
                if (array := reference()) is not None:
                    array.flags.writeable = False

    def __call__(self, function: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        def iterate(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            # The mode is left around each yield, or it would leak into the consumer.
            generator = function(*args, **kwargs)
            resume, argument = generator.send, None
            while True:
                try:
                    with self:
                        item = resume(argument)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, argument = generator.send, (yield item)
                except BaseException as error:
                    resume, argument = generator.throw, error

        if inspect.isasyncgenfunction(function):
            raise InvalidTypeError("use `with inference_mode():` inside an async generator")
        wrapper: Callable[..., Any] = call
        if inspect.iscoroutinefunction(function):
            wrapper = call_async
        elif inspect.isgeneratorfunction(function):
            wrapper = iterate
        return cast(Function, functools.wraps(function)(wrapper))


@overload
def inference_mode(enabled: bool = True) -> InferenceMode: ...
@overload
def inference_mode(enabled: Function) -> Function: ...
def inference_mode(enabled: bool | Function = True) -> InferenceMode | Function:
    """Switch inference mode on or off for a block or a function, in this thread or task."""
    if callable(enabled):
        return InferenceMode(True)(enabled)
    if not isinstance(enabled, bool):
        raise InvalidTypeError("enabled must be True or False", "enabled")
    return InferenceMode(enabled)


def is_inference_mode_enabled() -> bool:
    """Whether this thread or task is in inference mode."""
    return _block.get().results is not None


def track(result: Array) -> Array:
    """Mark an array that tensorserve made, so that the current block freezes it on exit."""
    results = _block.get().results
    if results is not None:
        key = id(result)
        results[key] = weakref.ref(result, lambda _: results.pop(key, None))
    return result
