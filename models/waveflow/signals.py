"""Checks on the mels and signals that callers give."""

from tensorserve.kernels.arrays import Array, finite_float32
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.models.waveflow.mel_scales import MelScale, natural_log

_MAX_AUDIO_CHANNELS = 8


def mel_batch(mel: Array, bands: int, scale: MelScale) -> Array:
    """A valid mel as natural logarithms in float32 (batch, bands, frames)."""
    if mel.ndim not in (2, 3) or mel.shape[-2] != bands:
        hint = "; it looks transposed" if mel.ndim in (2, 3) and mel.shape[-1] == bands else ""
        raise InvalidValueError(
            f"mel must have the shape ({bands} bands, frames) or (batch, {bands}, frames), "
            f"not {mel.shape}{hint}",
            "mel",
        )
    if not len(mel):
        raise InvalidValueError("mel is an empty batch", "mel")
    return natural_log(finite_float32(mel if mel.ndim == 3 else mel[None], "mel"), scale)


def signal_batch(signal: Array, name: str, mel: Array, rows: int, longest: int) -> Array:
    """Audio or noise that fits `mel`, as float32 (batch, samples) cut to whole columns."""
    batch = len(mel) if mel.ndim == 3 else 1
    if signal.ndim not in (1, 2) or (len(signal) if signal.ndim == 2 else 1) != batch:
        wanted = f"({batch}, samples)" if mel.ndim == 3 else "(samples,)"
        raise InvalidValueError(
            f"{name} must have the shape {wanted} to match the mel, not {signal.shape}", name
        )
    samples = signal.shape[-1]
    if samples > longest:
        raise InvalidValueError(
            f"{name} has {samples} samples, "
            f"but a mel of {mel.shape[-1]} frames covers only {longest}",
            name,
        )
    if samples < rows:
        raise InvalidValueError(f"{name} needs at least {rows} samples, not {samples}", name)
    return finite_float32(signal.reshape(batch, -1)[:, : samples // rows * rows], name)


def recording_batch(audio: Array) -> Array:
    """A valid recording as float32 (batch, samples)."""
    if audio.ndim not in (1, 2) or not audio.size:
        raise InvalidValueError(
            f"audio must have the shape (samples,) or (batch, samples) and not be empty; "
            f"its shape is {audio.shape}",
            "audio",
        )
    if audio.ndim == 2 and audio.shape[1] <= _MAX_AUDIO_CHANNELS < len(audio):
        raise InvalidValueError(
            f"audio of shape {audio.shape} looks like (samples, channels), but 2-D audio is "
            "(batch, samples); mix the channels down first",
            "audio",
        )
    return finite_float32(audio.reshape(-1, audio.shape[-1]), "audio")
