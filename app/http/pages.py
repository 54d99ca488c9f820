"""What is for people and for Prometheus: the web page, the API reference and the metrics."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.staticfiles import StaticFiles

from tensorserve.codecs.npy import write_npy
from tensorserve.http import v1, v2
from tensorserve.http.descriptions import ModelDescription, describe
from tensorserve.http.exchange import CurrentExchange
from tensorserve.http.json_route import json_router
from tensorserve.http.v1_codec import NPY

WEB = Path(__file__).parent.parent / "web"
_PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; frame-ancestors 'none'"
)

router = json_router("server")


class PageFiles(StaticFiles):
    def __init__(self) -> None:
        super().__init__(directory=WEB, follow_symlink=True)

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        # After an upgrade, a browser would otherwise mix old modules with new ones.
        response.headers["cache-control"] = "no-cache"
        return response


@router.get("/", include_in_schema=False)
async def page() -> HTMLResponse:
    headers = {"content-security-policy": _PAGE_POLICY}
    return HTMLResponse((WEB / "index.html").read_bytes(), headers=headers)


@router.get("/docs", include_in_schema=False)
async def reference() -> HTMLResponse:
    return HTMLResponse((WEB / "docs.html").read_bytes())


@cache
def _noisy_shells(depth: int = 24, side: int = 64) -> bytes:
    d, h, w = np.ogrid[:depth, :side, :side]
    radius = np.sqrt((2 * d - depth) ** 2 + (h - side / 2) ** 2 + (w - side / 2) ** 2)
    noise = np.random.default_rng(0).uniform(-0.7, 0.7, radius.shape)
    volume = np.cos(radius / 2.5) * np.exp(-radius / 30) + noise
    return b"".join(write_npy(volume[None].astype(np.float32)))


@router.get("/static/volume.npy", include_in_schema=False)
async def sample_volume() -> Response:
    """Something that pooling visibly smooths."""
    return Response(_noisy_shells(), media_type=NPY)


async def describe_model(model: v2.NamedModel) -> ModelDescription:
    return describe(model)


for _path in v1.MODEL_PATHS:
    router.get(_path, summary="A model's tasks, with their tensors and parameters")(describe_model)


@router.get(
    "/metrics",
    summary="Prometheus metrics",
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(exchange: CurrentExchange) -> PlainTextResponse:
    return PlainTextResponse(await exchange.plane.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
