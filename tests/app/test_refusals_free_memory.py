"""A refused request's tensors go at once, and do not wait for the cycle collector."""

import gc
import tracemalloc

import pytest
from starlette.testclient import TestClient

from tensorserve.http.application import create_app
from tensorserve.settings import Settings

SIZE = 4_000_000


@pytest.mark.parametrize("equation", ["ij->", "i->ij"])
def test_a_body_that_is_refused_in_a_thread_is_freed(equation):
    body = b'{"equation": "%s", "operands": [[%s1]]}' % (equation.encode(), b"1," * (SIZE // 2))
    with TestClient(create_app(Settings()), "http://127.0.0.1:8000") as client:
        client.get("/v2/models/waveflow").raise_for_status()
        gc.disable()
        tracemalloc.start()
        try:
            assert client.post("/v1/einsum", content=body).status_code == 422
            kept, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
            gc.enable()
    assert kept < SIZE
