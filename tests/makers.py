"""Models and inputs that tests and benchmarks make for themselves."""

from pathlib import Path

import numpy as np

from tensorserve.models.waveflow.config import WaveFlowConfig

DATA = Path(__file__).parent / "data"


def random_waveflow(data=None, **layout):
    """A config and weights under which every part of the network moves the result."""
    config = WaveFlowConfig(data=data or {}, model=layout)
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in config.weight_shapes().items():
        scale = 0.1 if name.endswith("bias") else np.prod(shape[1:]) ** -0.5
        scale *= 0.1 if "output_proj" in name else 0.5 if "resnet" in name else 1
        weights[name] = (rng.standard_normal(shape) * scale).astype(np.float32)
    return config, weights


def random_mel(frames, bands=80, seed=0):
    return np.random.default_rng(seed).normal(-4.7, 2, (bands, frames)).astype(np.float32)


def decibels(reference, other):
    return 10 * np.log10(np.sum(reference**2) / max(np.sum((reference - other) ** 2), 1e-30))
