"""Decoders, WaveFlow, plain ONNX models and the repository that holds them."""
