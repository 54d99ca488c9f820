"""Exit 0 if the server in this container is ready."""

import http.client
import os
import sys

port = os.environ.get("TENSORSERVE_PORT", "")
connection = http.client.HTTPConnection(
    "127.0.0.1", int(port) if port.isdigit() else 8000, timeout=4
)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != 200)
