import http.server
import threading

import pytest

from tests.processes import running_server, wait_until

pytestmark = pytest.mark.extended


def test_spans_reach_a_collector_under_the_callers_trace(monkeypatch):
    received = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    trace = "0123456789abcdef" * 2
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        monkeypatch.setenv(
            "OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{collector.server_port}"
        )
        monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "100")
        with running_server(otel=True) as server:
            headers = {"traceparent": f"00-{trace}-{trace[:16]}-01"}
            server.post("/v1/einsum", json={"equation": "i", "operands": [[1]]}, headers=headers)
            [export] = wait_until(
                lambda: [body for body in received if bytes.fromhex(trace) in body], 20
            )
        collector.shutdown()
    assert b"/v1/einsum" in export
