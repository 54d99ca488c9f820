"""Pooling, einsum, shuffles, decoding, text generation and WaveFlow on ONNX Runtime."""

from importlib.metadata import version as _version

from tensorserve.kernels import runtime as _runtime
from tensorserve.kernels.inference_mode import inference_mode as inference_mode
from tensorserve.kernels.inference_mode import (
    is_inference_mode_enabled as is_inference_mode_enabled,
)
from tensorserve.kernels.operations import *  # noqa: F403
from tensorserve.models.decoding import BeamSearchDecoder as BeamSearchDecoder
from tensorserve.models.decoding import Decoder as Decoder
from tensorserve.models.decoding import dynamic_decode as dynamic_decode
from tensorserve.models.generation import TextModel as TextModel
from tensorserve.models.waveflow import WaveFlow as WaveFlow
from tensorserve.settings import RuntimeSettings as _RuntimeSettings

__version__ = _version("tensorserve")

_runtime.configure(lambda: _runtime.Runtime(_RuntimeSettings()))
