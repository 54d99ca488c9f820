"""The Open Inference Protocol, as far as HTTP and gRPC share it."""
