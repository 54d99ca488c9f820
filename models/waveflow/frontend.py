"""Audio to log-mel, as PaddleSpeech prepares it for WaveFlow."""

import math
from functools import lru_cache

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Program, Runtime, Value
from tensorserve.kernels.runtime.tiles import even_slices
from tensorserve.models.waveflow.config import AudioConfig

PEAK = 0.999
MEL_FLOOR = 1e-5
_SILENCE = 1e-3
"""-60 dBFS. Audio that never reaches it is hiss or dither, and is not scaled up."""
_FRAMES_PER_TILE = 192

# Slaney's scale is linear up to 1 kHz, which is mel 15, and then has 27 mels per factor of 6.4.
_KNEE_HERTZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


def mel_spectrogram(
    audio: Array, sample_rate: int, config: AudioConfig, runtime: Runtime
) -> tuple[Array, Array]:
    """The mel (bands, frames) of mono float32 audio, and the scaled audio aligned with it."""
    if sample_rate != config.sample_rate:
        resampled = soxr.resample(np.ascontiguousarray(audio), sample_rate, config.sample_rate)
        audio = resampled if len(resampled) else audio[:1]
    hop = config.hop_length
    frames = -(-len(audio) // hop)
    margin = (config.n_fft - hop) // 2
    padding = (frames - 1) * hop + config.n_fft - len(audio)
    padded = np.pad(audio, (padding // 2, padding - padding // 2), mode="reflect")
    peak = max(padded.max(), -padded.min())
    if peak >= _SILENCE:
        padded /= peak
        padded *= PEAK

    windows = sliding_window_view(padded, config.n_fft)[::hop]
    mel = np.empty((config.n_mels, frames), np.float32)
    program = _program(config)
    runtime.workers.for_each(
        lambda tile: runtime.run_into(program, [windows[tile]], mel.T[tile]),
        even_slices(frames, -(-frames // _FRAMES_PER_TILE)),
    )
    return mel, padded[margin : margin + frames * hop]


def filter_bank(config: AudioConfig) -> Array:
    """Triangles of equal area on Slaney's scale, as (bands, frequency bins)."""

    def to_mel(hertz: float) -> float:
        if hertz < _KNEE_HERTZ:
            return hertz * _KNEE_MEL / _KNEE_HERTZ
        return float(_KNEE_MEL + np.log(hertz / _KNEE_HERTZ) / _LOG_STEP)

    top = config.fmax or config.sample_rate / 2
    mels = np.linspace(to_mel(config.fmin), to_mel(top), config.n_mels + 2)[:, None]
    edges = np.where(
        mels < _KNEE_MEL,
        mels * _KNEE_HERTZ / _KNEE_MEL,
        _KNEE_HERTZ * np.exp((mels - _KNEE_MEL) * _LOG_STEP),
    )
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.fft.rfftfreq(config.n_fft, 1 / config.sample_rate)
    triangles = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low))


@lru_cache(maxsize=4)
def _program(config: AudioConfig) -> Program:
    """The transform as two small matrix products, over only the bins that some band uses.

    This is one step of Cooley and Tukey's. A frame is folded into rows, and the first product
    transforms each column. Bin k then needs only row k modulo the number of rows, and for a real
    signal the later rows are the conjugates of the earlier.
    """
    bank, size = filter_bank(config), config.n_fft
    window = np.zeros(size)
    start = (size - config.win_length) // 2
    window[start : start + config.win_length] = np.hanning(config.win_length + 1)[:-1]
    rows = max(count for count in range(1, math.isqrt(size) + 1) if size % count == 0)
    columns, kept = size // rows, rows // 2 + 1

    down = np.exp(-2j * np.pi / rows * np.outer(np.arange(kept), np.arange(rows)))
    first = np.stack([down.real, down.imag], axis=1).reshape(2 * kept, rows)
    # Bin -k has the magnitude of bin k, and one of the two lies in a row that is kept.
    used = np.flatnonzero(bank.any(axis=0))
    signed = np.where(used % rows < kept, used, -used)
    by_row = [signed[signed % rows == row] for row in range(kept)]
    widest = max(1, *map(len, by_row))
    across = np.zeros((kept, 2 * columns, widest), complex)
    bands = np.zeros((kept, widest, config.n_mels))
    for row, bins in enumerate(by_row):
        turns = np.exp(-2j * np.pi / size * np.outer(np.arange(columns), bins))
        across[row, :, : len(bins)] = np.concatenate([turns, 1j * turns])
        bands[row, : len(bins)] = bank[:, abs(bins)].T

    graph = Graph()

    def reshaped(value: Value, *shape: int) -> Value:
        return graph.op("Reshape", value, graph.constant(shape, np.int64))

    frames = graph.op("Mul", graph.input(), graph.constant(window, np.float32))
    folded = graph.op(
        "MatMul", graph.constant(first, np.float32), reshaped(frames, -1, rows, columns)
    )
    folded = graph.op("Transpose", reshaped(folded, -1, kept, 2 * columns), perm=[1, 0, 2])
    squares = []
    for basis in (across.real, across.imag):
        part = graph.op("MatMul", folded, graph.constant(basis, np.float32))
        squares.append(graph.op("Mul", part, part))
    magnitude = graph.op("Transpose", graph.op("Sqrt", graph.op("Add", *squares)), perm=[1, 0, 2])
    mel = graph.op(
        "MatMul",
        reshaped(magnitude, -1, kept * widest),
        graph.constant(bands.reshape(kept * widest, -1), np.float32),
    )
    floored = graph.op("Max", mel, graph.constant(MEL_FLOOR, np.float32))
    return graph.finish(graph.op("Log", floored))
