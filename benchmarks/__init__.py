"""Measurements for docs/performance.md."""

import os

# Here ONNX Runtime is imported before tensorserve, and by the peers' servers too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
