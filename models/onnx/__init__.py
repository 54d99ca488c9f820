"""Users' own ONNX models."""
