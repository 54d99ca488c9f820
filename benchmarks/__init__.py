"""Measurements for docs/performance.md."""

import os

# Here ONNX Runtime is imported before tensorserve, and by the peers' servers too.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# These hold NumPy to an old kernel, and are read when it is imported.
for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(_name, None)
