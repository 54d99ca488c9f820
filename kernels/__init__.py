"""The ONNX Runtime layer and the tensor operations lowered onto it."""
