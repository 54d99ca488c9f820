"""ModelInfer and ModelStreamInfer."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing

from grpc.aio import EOF
from tritonclient.grpc.service_pb2 import ModelInferResponse, ModelStreamInferResponse

from tensorserve.codecs.npy import Buffer
from tensorserve.errors import UnreadableError
from tensorserve.grpc.calls import Rpc
from tensorserve.grpc.codec import GrpcCodec, StreamingCodec, final_mark, parse_request
from tensorserve.grpc.wire import field_head

_SHORT_REPLY_BYTES = 2**16
_RESPONSE = ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER


async def infer(rpc: Rpc, requests: object) -> bytes:
    """Served as a stream of one request, so that its message is read only once it has a place."""
    with rpc.begin() as inference:
        content = await inference.receive_whole(rpc.context.read())
        if content is EOF:
            raise UnreadableError("the call holds no request")
        message = parse_request(content, inference)
        model = await inference.find_model(message.model_name, message.model_version or None)
        codec = GrpcCodec(inference, model, message, len(content))
        del content, message
        response = b"".join((await inference.answer(codec)).parts)
        if len(response) > _SHORT_REPLY_BYTES:
            inference.end_with_task(len(response))
        return response


async def stream_infer(rpc: Rpc, requests: object) -> None:
    """Requests run side by side, so that they can share a batch, and are answered in order.

    Only streams of tokens do not wait for their turn, if they have ids.
    """
    sending = asyncio.Lock()
    places = asyncio.Semaphore(max(1, rpc.plane.settings.max_requests // 2))
    previous: asyncio.Task[None] | None = None
    async with asyncio.TaskGroup() as answers:
        while await places.acquire() and (content := await rpc.context.read()) is not EOF:
            own = Rpc(rpc.plane, rpc.method, rpc.context)
            previous = answers.create_task(_answer_in_turn(own, content, previous, sending))
            previous.add_done_callback(lambda _: places.release())


async def _answer_in_turn(
    rpc: Rpc, content: bytes, previous: "asyncio.Task[None] | None", sending: asyncio.Lock
) -> None:
    """A failure is a message too, and leaves the stream open."""
    request_id, writing, interleaves = "", False, False

    async def write(parts: Sequence[Buffer]) -> None:
        nonlocal writing
        size, writing = sum(map(len, parts)), True
        message = b"".join([field_head(_RESPONSE, size), *parts])
        async with sending:
            await inference.send(rpc.context.write(message), size)
        writing = False

    try:
        with rpc.begin() as inference:
            message = parse_request(content, inference)
            request_id = message.id
            model = await inference.find_model(message.model_name, message.model_version or None)
            codec = StreamingCodec(inference, model, message, len(content))
            parts, stream, interleaves = await inference.answer(codec)
            await _turn(None if interleaves else previous)
            if stream:
                async with aclosing(stream):
                    async for piece in stream:
                        await write([*piece, final_mark(False)])
            if not stream or codec.envelope.marks_final_response:
                await write([*parts, final_mark(True)])
        rpc.log()
    except Exception as error:
        failure = rpc.fail(error)
        if writing:
            # After half a message nothing more can be sent.
            raise
        await _turn(None if interleaves else previous)
        failed = ModelStreamInferResponse(
            error_message=failure.message, infer_response=ModelInferResponse(id=request_id)
        )
        failed.infer_response.MergeFromString(final_mark(True))
        async with sending:
            await rpc.context.write(failed.SerializeToString())
    # The next request waits only for this one.
    await _turn(previous)


async def _turn(previous: "asyncio.Task[None] | None") -> None:
    if previous and not previous.done():
        await asyncio.wait([previous])
