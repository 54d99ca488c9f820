"""Text over /v1, /v2 and gRPC."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
import tritonclient.grpc as grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tensorserve import TextModel
from tests.processes import free_port, running_server, wait_until
from tests.text_makers import write_decoder, write_encoder_decoder

SAMPLING = {"do_sample": True, "seed": 5, "temperature": 2.0, "min_new_tokens": 20}
ENDLESS = {"max_new_tokens": 2000, "min_new_tokens": 2000}
_BUSYWORK = """side = Constant<value_ints = [500, 500]>() least = ReduceMin<keepdims = 0>(x)
    wide = Expand(least, side) square2 = MatMul(wide, wide) most = ReduceMax<keepdims = 0>(square2)
    nil = Sub(most, most) hidden = Sum(x, seen, nil)"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_decoder(root / "decoder")
    write_encoder_decoder(root / "pair")
    write_decoder(root / "slow", changes=[("hidden = Add(x, seen)", _BUSYWORK)])
    write_decoder(root / "odd", changes=[("g (", "g (float[B] mood, ")])
    return root


@pytest.fixture(scope="module")
def server(repository):
    with running_server(model_repository=repository, grpc_port=free_port()) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="module", params=["decoder", "pair"])
def case(request, repository):
    return request.param, TextModel.load(repository / request.param).generate("Hé", **SAMPLING)


def events(text):
    assert text.endswith("\n\n")
    return [json.loads(each.removeprefix("data: ")) for each in text.split("\n\n")[:-1]]


def inputs(client, **arrays):
    return [
        client.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)
        for name, x in arrays.items()
    ]


def strings(*texts):
    return np.array(texts, object)


def test_v1_gives_text_and_ids_whole_or_as_events(server, case):
    name, made = case
    path, request = f"/v1/models/{name}/generate", {"prompt": "Hé"} | SAMPLING
    assert server.post(path, json=request).json() == {
        "text": made.text,
        "ids": {"dtype": "int64", "shape": [20], "data": made.ids.tolist()},
        "finish_reason": "length",
        "seed": 5,
    }
    streamed = server.post(path, json=request | {"stream": True})
    assert streamed.headers["content-type"] == "text/event-stream; charset=utf-8"
    pieces = events(streamed.text)
    assert "".join(each["text"] for each in pieces) == made.text
    assert [each["ids"]["data"] for each in pieces] == made.ids[:, None].tolist()
    assert [each["finish_reason"] for each in pieces] == [None] * 19 + ["length"]
    request = {"input_ids": list("Hé".encode())} | SAMPLING
    binary = server.post(path, json=request, headers={"accept": "application/x-npy"})
    assert np.load(io.BytesIO(binary.content)).tolist() == made.ids.tolist()


def test_a_stop_string_may_be_in_the_query(server, case):
    name, made = case
    stop = next(letter for letter in made.text if letter.isascii())
    reply = server.post(
        f"/v1/models/{name}/generate",
        params={"stop": ["a,b", stop]},
        json={"prompt": "Hé"} | SAMPLING,
    ).json()
    assert (reply["text"], reply["finish_reason"]) == (made.text.partition(stop)[0], "stop")


def test_tritons_generate_extension(server, case):
    name, made = case
    request = {"id": "7", "text_input": "Hé", "parameters": SAMPLING | {"stream": False}}
    whole = server.post(f"/v2/models/{name}/versions/1/generate", json=request).json()
    assert (whole["id"], whole["model_name"], whole["model_version"]) == ("7", name, "1")
    assert whole["text_output"] == made.text
    flat = {"text_input": "Hé", "stop": ["no such text"]} | SAMPLING
    pieces = events(server.post(f"/v2/models/{name}/generate_stream", json=flat).text)
    assert len(pieces) == 20 and "".join(each["text_output"] for each in pieces) == made.text


def test_tritons_http_client_generates_through_infer(server, case):
    name, made = case
    with tritonclient.http.InferenceServerClient(server.address) as client:
        given = inputs(tritonclient.http, prompt=strings("Hé"))
        result = client.infer(name, given, parameters=SAMPLING)
    assert result.as_numpy("text").item().decode() == made.text


def test_tokens_stream_over_grpc(server, case):
    name, made = case
    heard = SimpleQueue()
    with grpc.InferenceServerClient(server.grpc_address) as client:
        whole = client.infer(name, inputs(grpc, text_input=strings("Hé")), parameters=SAMPLING)
        assert whole.as_numpy("text_output").item().decode() == made.text
        client.start_stream(lambda result, error: heard.put(error or result))
        given = inputs(grpc, text_input=strings("Hé"), stream=np.array([True]))
        client.async_stream_infer(name, given, parameters=SAMPLING)
        pieces = [heard.get(timeout=60) for _ in range(20)]
    assert b"".join(each.as_numpy("text_output").item() for each in pieces).decode() == made.text
    assert [each.as_numpy("finish_reason").item() for each in pieces[-2:]] == [b"", b"length"]


def test_a_grpc_stream_does_not_wait_behind_another_and_a_cancellation_frees_both(server):
    heard = SimpleQueue()
    with grpc.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: heard.put(error or result))
        for request_id in "ab":
            given, parameters = inputs(grpc, prompt=strings("Hi")), ENDLESS | {"stream": True}
            client.async_stream_infer("slow", given, request_id=request_id, parameters=parameters)
        order = []
        while "b" not in order:
            order.append(heard.get(timeout=60).get_response().id)
        assert len(order) < 2000
        client.stop_stream(cancel_requests=True)
    wait_until(lambda: server.metric("tensorserve_bytes_in_flight") == 0)


def test_answers_do_not_depend_on_who_else_is_asking(server):
    def ask(index):
        request = SAMPLING | {"prompt": "word " * index, "seed": index, "max_new_tokens": 9 + index}
        return server.post("/v1/models/decoder/generate", json=request).json()["ids"]

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == list(map(ask, range(24)))


def test_a_client_of_http_1_0_gets_plain_events_and_its_leaving_frees_the_cache(server):
    def ask(connection, name, request):
        body = json.dumps({"prompt": "Hi", "stream": True} | request)
        head = f"POST /v1/models/{name}/generate HTTP/1.0\r\nHost: localhost\r\n"
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection.makefile("rb")

    with server.connect() as connection, ask(connection, "decoder", SAMPLING) as reply:
        head, _, body = reply.read().decode().partition("\r\n\r\n")
    assert "x-accel-buffering: no" in head and "chunked" not in head and len(events(body)) == 20
    left = 'tensorserve_failures_total{model="slow"'
    before = server.metric(left)
    with server.connect() as connection, ask(connection, "slow", ENDLESS) as reply:
        next(line for line in reply if line.startswith(b"data: "))
        assert server.metric("tensorserve_bytes_in_flight") > 2000 * 128
    wait_until(lambda: server.metric("tensorserve_bytes_in_flight") == 0)
    assert server.metric(left) == before + 1


def test_a_deadline_is_a_status_or_the_last_event(server):
    path, request = "/v1/models/slow/generate", {"prompt": "Hi"} | ENDLESS
    assert (
        server.post(path, json=request, headers={"tensorserve-timeout": "0.05"}).status_code == 504
    )
    late = server.post(
        path, json=request | {"stream": True}, headers={"tensorserve-timeout": "0.5"}
    )
    *pieces, last = events(late.text)
    assert pieces and "deadline" in last["error"]


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/models/pair/generate", {"prompt": "x" * 2049, "stream": True}, 422, "2049 tokens"),
        ("/v1/models/pair/generate", {"prompt": ["a", "b"]}, 422, "one string"),
        ("/v1/models/odd/generate", {"prompt": "a"}, 404, "'mood' is not understood"),
        ("/v2/models/pair/generate_stream", {"text_input": "a", "top": 1}, 400, "'top'"),
        ("/v2/models/pair/generate", {"prompt": "a"}, 400, "text_input must be a string"),
        ("/v2/models/pair/generate", {"text_input": "a", "parameters": [1]}, 400, "an object"),
        ("/v2/models/einsum/generate", {"text_input": "a"}, 404, "cannot 'generate'"),
    ],
)
def test_errors_have_their_status_and_cause(server, path, body, status, cause):
    reply = server.post(path, json=body)
    assert reply.status_code == status and cause in reply.json()["error"]


def test_the_listing_and_grpc_say_why_a_model_cannot_generate(server):
    [odd] = [each for each in server.get("/v1/models").json()["models"] if each["name"] == "odd"]
    assert odd["tasks"] == ["infer"] and "'mood'" in odd["reason"]
    with (
        grpc.InferenceServerClient(server.grpc_address) as client,
        pytest.raises(InferenceServerException, match="'mood'"),
    ):
        client.infer("odd", inputs(grpc, text_input=strings("Hi")))
