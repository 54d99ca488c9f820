"""Check the answer over gRPC of the server in this container."""

import os

import numpy as np
import tritonclient.grpc as triton

client = triton.InferenceServerClient(f"127.0.0.1:{os.environ['TENSORSERVE_GRPC_PORT']}")
x = triton.InferInput("x", [2, 2], "INT64")
x.set_data_from_numpy(np.array([[1, 2], [3, 4]]))
trace = client.infer("einsum", [x], parameters={"equation": "ii"}, client_timeout=60)
assert trace.as_numpy("output") == 5, trace.get_response()
print("Einsum is right over gRPC")
