"""The scales on which other tools give a mel, and the values that betray a wrong one."""

import math
from typing import Literal

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.models.waveflow.frontend import MEL_FLOOR

MelScale = Literal["ln", "log10", "db", "linear"]

_NATS_PER_UNIT = {"ln": 1.0, "log10": math.log(10), "db": math.log(10) / 20}
_HIGHEST = 32
"""Above the logarithm of the power of unscaled 16-bit audio, as Kaldi gives it."""
_LOWEST = -37
"""Below the logarithm of float64's epsilon. Only a tool's floor for silence is lower."""
_LINEAR_SKEW = 15
"""Magnitudes peak at more than this many times their mean. Logarithms do not."""


def natural_log(mel: Array, scale: MelScale) -> Array:
    """A finite (batch, bands, frames) mel on the scale that the network takes."""
    if not mel.size:
        return mel
    if scale == "linear":
        converted = np.log(np.maximum(mel, MEL_FLOOR))
        # Resizing a spectrogram can leave it a little below zero.
        wrong = (mel.min(axis=(1, 2)) < -0.01 * mel.max(axis=(1, 2))) | _impossible(converted)
    else:
        with np.errstate(over="ignore"):
            converted = mel if scale == "ln" else mel * _NATS_PER_UNIT[scale]
        wrong = _impossible(converted) | _looks_linear(mel)
    if wrong.any():
        item = mel[wrong.argmax()]
        raise InvalidValueError(
            f"mel runs from {item.min():.3g} to {item.max():.3g} with a median of "
            f"{np.median(item):.3g}, which no mel on the scale {scale} does; "
            "set mel_scale to the scale that it has: ln, log10, db or linear",
            "mel_scale",
        )
    return mel if scale == "ln" else np.maximum(converted, math.log(MEL_FLOOR))


def _impossible(logarithms: Array) -> Array:
    highest, floor = logarithms.max(axis=(1, 2)), logarithms.min(axis=(1, 2), keepdims=True)
    wrong: Array = (highest > _HIGHEST) | (highest < _LOWEST)
    if floor.min() < _LOWEST:
        wrong |= ((logarithms > floor) & (logarithms < _LOWEST)).mean(axis=(1, 2)) > 0.01
    return wrong


def _looks_linear(mel: Array) -> Array:
    positive: Array = mel.min(axis=(1, 2)) >= 0
    if positive.any():
        positive &= mel.max(axis=(1, 2)) / _LINEAR_SKEW > mel.mean(axis=(1, 2), dtype=np.float64)
    return positive
