"""With `--device cuda` every test computes on the GPU. These have no meaning without one."""

import numpy as np
import pytest

import tensorserve
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, use_runtime
from tests.makers import random_mel


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_no_node_of_a_float_graph_falls_back_to_the_cpu(device, caplog, dtype):
    if device != "cuda":
        pytest.skip("needs a GPU and --device cuda")
    with use_runtime(Runtime(RuntimeConfig(device="cuda"))):
        x = np.ones((2, 9, 9, 9), dtype)
        tensorserve.avg_pool3d(x, 7, 2, "same", count_include_pad=False)
        tensorserve.einsum("abcd,abed,c->ce", x, x, x[0, 0, 0])
        tensorserve.shuffle_dim(x, 3)
        voice = tensorserve.WaveFlow.load()
        mel, audio = voice.mel(voice.synthesize(random_mel(4)), 22050)
        voice.encode(audio, mel)
    assert "on the CPU" not in caplog.text
