"""The WaveFlow vocoder."""

from tensorserve.models.waveflow.model import WaveFlow

__all__ = ["WaveFlow"]
