"""Exit 0 if the server in this container is ready."""

import http.client
import os
import ssl
import sys

port = os.environ.get("TENSORSERVE_PORT", "")
address = "127.0.0.1", int(port) if port.isdigit() else 8000
if os.environ.get("TENSORSERVE_TLS_CERT_FILE"):
    # The certificate is for the public name, and this request carries no secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(*address, timeout=4, context=context)
else:
    connection = http.client.HTTPConnection(*address, timeout=4)
connection.request("GET", "/v2/health/ready")
sys.exit(connection.getresponse().status != 200)
