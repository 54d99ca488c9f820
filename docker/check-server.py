"""Check a running server's answers to pooling, einsum and synthesis. Needs only Python.

python3 docker/check-server.py http://127.0.0.1:8000
"""

import array
import io
import json
import math
import statistics
import sys
import time
import urllib.request
import wave

URL = sys.argv[1]
JSON = "application/json"


def fetch(path, body=None, given=JSON, accept=JSON):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(URL + path, data, {"Content-Type": given, "Accept": accept})
    with urllib.request.urlopen(request, timeout=60) as response:
        return json.load(response) if accept == JSON else response.read()


def loudness(wav):
    with wave.open(io.BytesIO(wav)) as file:
        samples = array.array("h", file.readframes(file.getnframes()))
    return [math.hypot(*samples[start : start + 1024]) for start in range(0, 80_000, 1024)]


for attempts_left in reversed(range(120)):
    try:
        fetch("/v2/health/ready")
        break
    except OSError:
        if not attempts_left:
            raise
        time.sleep(0.5)

pooled = fetch("/v1/avg_pool3d", {"x": [[[[1, 2], [3, 4]], [[5, 6], [7, 8]]]], "kernel_size": 2})
assert pooled["output"]["data"] == [[[[4.5]]]], pooled
product = fetch("/v1/einsum", {"equation": "ij,j", "operands": [[[1, 2], [3, 4]], [5, 6]]})
assert product["output"]["data"] == [17, 39], product

NPY = "application/x-npy"
sample = fetch("/static/sample.wav", accept="audio/wav")
mel = fetch("/v1/models/waveflow/mel", sample, "audio/wav", NPY)
speech = fetch("/v1/models/waveflow/synthesize?seed=0", mel, NPY, "audio/wav")
likeness = statistics.correlation(loudness(sample), loudness(speech))
assert likeness > 0.9, likeness
print(f"Pooling and einsum are right; the speech's envelope correlates at {likeness:.2f}")
