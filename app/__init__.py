"""Pooling, einsum, shuffles, decoding and WaveFlow on ONNX Runtime."""

from tensorserve.kernels import runtime as _runtime
from tensorserve.kernels.contraction import einsum, einsum_plan
from tensorserve.kernels.inference import inference_mode, is_inference_mode_enabled
from tensorserve.kernels.pooling import avg_pool3d
from tensorserve.kernels.shuffle import shuffle_dim
from tensorserve.models.decoding import BeamSearchDecoder, Decoder, dynamic_decode
from tensorserve.models.waveflow import WaveFlow
from tensorserve.settings import RuntimeSettings as _RuntimeSettings

__all__ = [
    "BeamSearchDecoder",
    "Decoder",
    "WaveFlow",
    "avg_pool3d",
    "dynamic_decode",
    "einsum",
    "einsum_plan",
    "inference_mode",
    "is_inference_mode_enabled",
    "shuffle_dim",
]

_runtime.configure(lambda: _runtime.Runtime(_RuntimeSettings()))
