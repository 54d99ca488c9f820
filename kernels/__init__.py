"""The ONNX Runtime layer and the tensor operations lowered onto it."""

import os

# ONNX Runtime otherwise uploads usage events, and reads this only while it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
