"""Calls in both directions between the supervisor and a worker, over a private pair of sockets."""

import asyncio
import itertools
import pickle
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from tensorserve.dataplane.rollouts import WorkerGoneError

Methods = Mapping[str, Callable[..., Awaitable[Any]]]


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._asked: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    @classmethod
    async def open(cls, end: socket.socket) -> Self:
        return cls(*await asyncio.open_connection(sock=end))

    async def call(self, method: str, *arguments: Any) -> Any:
        number, answer = next(self._numbers), asyncio.get_running_loop().create_future()
        self._asked[number] = answer
        try:
            self._send(number, method, arguments)
            return await answer
        finally:
            del self._asked[number]

    async def serve(self, methods: Methods) -> None:
        """Answer the other side until it has gone."""
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                size = int.from_bytes(await self._reader.readexactly(4))
                number, method, content = pickle.loads(await self._reader.readexactly(size))
                if method:
                    task = asyncio.create_task(self._answer(number, methods[method](*content)))
                    self._answering.add(task)
                    task.add_done_callback(self._answering.discard)
                else:
                    self._settle(number, content)
        self._writer.close()
        for number in self._asked:
            self._settle(number, WorkerGoneError())

    def _settle(self, number: int, outcome: Any) -> None:
        if (answer := self._asked.get(number)) and not answer.done():
            (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)

    async def _answer(self, number: int, work: Awaitable[Any]) -> None:
        try:
            outcome = await work
        except Exception as error:
            outcome = error
        with suppress(WorkerGoneError):
            self._send(number, None, outcome)

    def _send(self, number: int, method: str | None, content: Any) -> None:
        if self._writer.is_closing():
            raise WorkerGoneError
        message = pickle.dumps((number, method, content))
        self._writer.write(len(message).to_bytes(4) + message)


class Remote:
    """The other side's methods, as attributes."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return lambda *arguments: self._channel.call(method, *arguments)
