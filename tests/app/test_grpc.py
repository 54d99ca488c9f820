"""gRPC, through Triton's real clients."""

import asyncio
import queue

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.grpc.aio
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tensorserve import WaveFlow
from tests.makers import decibels, random_mel, write_scaler
from tests.processes import free_port, running_server, wait_until

ONES = np.ones((1, 2), np.float32)


def inputs(**tensors):
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in tensors.items()
    ]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.grpc_address) as connected:
        yield connected


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.grpc_address) as opened:
        yield opened


def status_of(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def test_health_metadata_config_statistics_and_index(client, channel):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("scale", "2") and not client.is_model_ready("engine")
    assert "classification" in client.get_server_metadata().extensions
    metadata = client.get_model_metadata("scale")
    assert (metadata.versions, metadata.inputs[0].shape) == (["2", "10"], [-1, 2])
    assert client.get_model_config("lookup").config.max_batch_size == 8
    before = client.get_inference_statistics("scale", "2").model_stats[0].inference_count
    client.infer("scale", inputs(x=ONES), "2")
    [after] = client.get_inference_statistics("scale", "2").model_stats
    assert (after.inference_count, after.batch_stats[0].batch_size) == (before + 1, 1)
    states = {each.name: each.state for each in client.get_model_repository_index().models}
    assert (states["engine"], states["waveflow"]) == ("UNAVAILABLE", "READY")
    health = health_pb2_grpc.HealthStub(channel)
    assert (
        health.Check(health_pb2.HealthCheckRequest()).status
        == health_pb2.HealthCheckResponse.SERVING
    )
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="other"))


@pytest.mark.parametrize("length", [0, 3, 2**21], ids=["empty", "small", "over 4 MB"])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4"])
def test_raw_contents(client, dtype, length):
    x = np.arange(length).astype("u1").astype(dtype).repeat(3).reshape(-1, 3)
    result = client.infer(
        "shuffle_dim", inputs(x=x), request_id="r", parameters={"axis": 1, "seed": 7}
    )
    np.testing.assert_array_equal(result.as_numpy("output"), x, strict=True)
    response = result.get_response()
    assert (response.id, response.parameters["seed"].int64_param) == ("r", 7)


def test_strings_classes_compression_and_a_users_parameters(client):
    texts = {"a": np.array(["né", ""], object), "b": np.array(["e", "\N{SNOWMAN}"], object)}
    joined = client.infer(
        "join", inputs(**texts), compression_algorithm="gzip", parameters={"a": 1}
    )
    assert [each.decode() for each in joined.as_numpy("c")] == ["née", "\N{SNOWMAN}"]
    top = [triton.InferRequestedOutput("scores", class_count=1)]
    classes = client.infer("fruit", inputs(x=np.float32([[1, 5, 2, 4]])), outputs=top, priority=1)
    assert classes.as_numpy("scores").tolist() == [[b"5.000000:1:pickle"]]


def typed(channel, model, tensors, **parameters):
    request = service_pb2.ModelInferRequest(model_name=model, inputs=tensors, parameters=parameters)
    return triton.InferResult(
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    )


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("INT64", "int64_contents", [-(2**63), 2**63 - 1]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP32", "fp32_contents", [0.5, np.inf]),
        ("FP64", "fp64_contents", [0.1, -1e300]),
    ],
)
def test_typed_contents(channel, datatype, field, values):
    tensor = {"name": "x", "datatype": datatype, "shape": [2], "contents": {field: values}}
    result = typed(channel, "einsum", [tensor], equation={"string_param": "i"})
    assert result.as_numpy("output").tolist() == values


def test_typed_strings_and_typed_contents_over_4_mb(channel):
    texts = [
        {
            "name": name,
            "datatype": "BYTES",
            "shape": [1],
            "contents": {"bytes_contents": [name.encode()]},
        }
        for name in "ab"
    ]
    assert typed(channel, "join", texts).as_numpy("c").tolist() == [b"ab"]
    tensor = {
        "name": "x",
        "datatype": "FP64",
        "shape": [10**6],
        "contents": {"fp64_contents": [0.5] * 10**6},
    }
    assert (
        typed(channel, "einsum", [tensor], equation={"string_param": "i->"}).as_numpy("output")
        == 5e5
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"datatype": "INT8"}, "cannot hold"),
        ({"datatype": "FP16"}, "needs raw_input_contents"),
        ({"datatype": "FP32"}, "0 values in fp32_contents"),
        ({"shape": [-1]}, "0 or more"),
        ({"parameters": {"shared_memory_region": {"string_param": "a"}}}, "not supported"),
    ],
)
def test_bad_typed_contents(channel, changes, cause):
    tensor = {"name": "x", "datatype": "INT32", "shape": [1], "contents": {"int_contents": [300]}}
    with pytest.raises(grpc.RpcError, match=cause) as caught:
        typed(channel, "einsum", [tensor | changes], equation={"string_param": "i"})
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_errors_have_their_status_codes(client, channel):
    mel = inputs(mel=random_mel(4000))
    huge = {"pad_mode": "pad", "padding": 10**5}
    assert status_of(client.infer, "absent", [])[0] == "NOT_FOUND"
    assert status_of(client.get_model_config, "scale", "3")[0] == "NOT_FOUND"
    assert status_of(client.infer, "scale", inputs(x=ONES.T))[0] == "INVALID_ARGUMENT"
    assert (
        "ModelStreamInfer"
        in status_of(client.infer, "waveflow", mel, parameters={"stream": True})[1]
    )
    assert status_of(client.infer, "waveflow", mel, timeout=100_000)[0] == "DEADLINE_EXCEEDED"
    assert status_of(client.load_model, "scale")[0] == "PERMISSION_DENIED"
    assert status_of(client.get_trace_settings)[0] == "UNIMPLEMENTED"
    pooled = status_of(client.infer, "avg_pool3d", inputs(x=ONES[None, None]), parameters=huge)
    assert (pooled[0], "MAX_RESULT_BYTES" in pooled[1]) == ("RESOURCE_EXHAUSTED", True)
    with pytest.raises(grpc.RpcError, match="not a ModelInferRequest"):
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff")


def test_a_clients_deadline_and_its_cancellation_stop_the_work(server, client):
    def failures(reason):
        return server.metric(f'tensorserve_failures_total{{model="waveflow",reason="{reason}"')

    mel, before = inputs(mel=random_mel(4000)), [failures("deadline"), failures("disconnected")]
    assert status_of(client.infer, "waveflow", mel, client_timeout=1)[0] == "DEADLINE_EXCEEDED"
    wait_until(lambda: failures("deadline") == before[0] + 1)
    call = client.async_infer("waveflow", mel, lambda result, error: None)
    wait_until(lambda: server.metric("tensorserve_bytes_in_flight") > 10**8)
    call.cancel()
    wait_until(lambda: failures("disconnected") == before[1] + 1)
    assert server.metric("tensorserve_bytes_in_flight") == 0


def test_a_stream_of_requests_shares_batches_keeps_order_and_survives_an_error(server, client):
    answers, runs = queue.Queue(), server.metric('tensorserve_batch_size_count{model="lookup"')
    client.start_stream(lambda result, error: answers.put(error or result))
    for index in (*range(6), 500, 6):
        client.async_stream_infer("lookup", inputs(index=np.array([index])), request_id=str(index))
    got = [answers.get(timeout=60) for _ in range(8)]
    client.stop_stream()
    assert "out of data bounds" in got.pop(6).message()
    assert [(each.get_response().id, each.as_numpy("value").item()) for each in got] == [
        (str(index), 2 * index) for index in range(7)
    ]
    assert server.metric('tensorserve_batch_size_count{model="lookup"') - runs < 7


def test_the_aio_client_gets_audio_in_pieces(server):
    mel = random_mel(160)

    async def requests():
        parameters = {"stream": True, "seed": 3}
        request = {"model_name": "waveflow", "inputs": inputs(mel=mel), "parameters": parameters}
        yield request

    async def calls():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc_address) as client:
            scaled = await client.infer("scale", inputs(x=ONES))
            return scaled, [result async for result, _ in client.stream_infer(requests())]

    scaled, pieces = asyncio.run(calls())
    assert scaled.as_numpy("y").tolist() == [[10, 10]]
    audio = np.concatenate([each.as_numpy("audio") for each in pieces])
    assert len(pieces) > 1 and decibels(WaveFlow.load().synthesize(mel, seed=3), audio) > 40


def test_a_streams_end_is_marked_when_that_is_asked_for(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(result.get_response()))
    client.async_stream_infer(
        "waveflow",
        inputs(mel=random_mel(9)),
        parameters={"stream": True},
        enable_empty_final_response=True,
    )
    client.stop_stream()
    marks = [
        (bool(r.outputs), r.parameters["triton_final_response"].bool_param) for r in answers.queue
    ]
    assert marks == [(True, False), (False, True)]


def test_workers_share_the_port_the_limits_the_control_and_the_drain(tmp_path):
    write_scaler(tmp_path / "scale", 2)
    settings = {"workers": 2, "model_control": True, "max_body_bytes": "1MB", "drain_delay": 1}
    with (
        running_server(model_repository=tmp_path, grpc_port=free_port(), **settings) as server,
        triton.InferenceServerClient(server.grpc_address) as client,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        wait_until(lambda: server.log.count("] Ready") == 2)
        write_scaler(tmp_path / "scale", 3, 2)
        client.load_model("scale")
        for _ in range(8):
            own = [("grpc.use_local_subchannel_pool", 1)]
            with triton.InferenceServerClient(server.grpc_address, channel_args=own) as fresh:
                assert fresh.infer("scale", inputs(x=ONES)).as_numpy("y").tolist() == [[3, 3]]
        assert client.get_inference_statistics("scale", "2").model_stats[0].inference_count == 8
        large = inputs(x=np.ones((2**18, 2), np.float32))
        assert status_of(client.infer, "scale", large)[0] == "RESOURCE_EXHAUSTED"
        client.unload_model("scale")
        assert not client.is_model_ready("scale")

        watched = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(watched).status == health_pb2.HealthCheckResponse.SERVING
        answers = queue.Queue()
        client.async_infer(
            "waveflow",
            inputs(mel=random_mel(400)),
            lambda result, error: answers.put(error or result),
        )
        wait_until(lambda: server.metric("tensorserve_requests_in_flight"))
        server.process.terminate()
        assert next(watched).status == health_pb2.HealthCheckResponse.NOT_SERVING
        watched.cancel()
        assert answers.get(timeout=60).as_numpy("audio").shape == (400 * 256 - 272,)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
