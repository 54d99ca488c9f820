"""What is for people and for Prometheus: the web page, the API reference and the metrics."""

from pathlib import Path

from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import HTMLResponse, PlainTextResponse

from tensorserve.http.exchange import CurrentExchange
from tensorserve.http.json_route import json_router

WEB = Path(__file__).parent.parent / "web"
_PAGE_POLICY = (
    "default-src 'self'; img-src 'self' data:; media-src 'self' blob:; frame-ancestors 'none'"
)

router = json_router("server")


@router.get("/", include_in_schema=False)
async def page() -> HTMLResponse:
    headers = {"content-security-policy": _PAGE_POLICY}
    return HTMLResponse((WEB / "index.html").read_bytes(), headers=headers)


@router.get("/docs", include_in_schema=False)
async def reference() -> HTMLResponse:
    # Relative addresses work under any prefix, even one that the server was not told of.
    return get_swagger_ui_html(
        title="tensorserve",
        openapi_url="openapi.json",
        swagger_js_url="docs-static/swagger-ui-bundle.js",
        swagger_css_url="docs-static/swagger-ui.css",
        swagger_favicon_url="docs-static/favicon.png",
        swagger_ui_parameters={"validatorUrl": None},
    )


@router.get(
    "/metrics",
    summary="Prometheus metrics",
    responses={200: {"content": {"text/plain": {"schema": {"type": "string"}}}}},
)
async def metrics(exchange: CurrentExchange) -> PlainTextResponse:
    return PlainTextResponse(await exchange.plane.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)
