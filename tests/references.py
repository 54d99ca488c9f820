"""Plain NumPy statements of each operation, written from their definitions, in float64."""

import itertools
import math

import numpy as np


def avg_pool3d(
    x,
    kernel_size=(1, 1, 1),
    stride=(1, 1, 1),
    pad_mode="valid",
    padding=(0, 0, 0),
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
    extra_depth_pad="back",
):
    """None where the parameters leave no result."""
    axes = []
    for axis, (n, k, s, p) in enumerate(
        zip(x.shape[-3:], kernel_size, stride, padding, strict=True)
    ):
        before = after = p
        if pad_mode == "same":
            count = math.ceil(n / s)
            total = max((count - 1) * s + k - n, 0)
            before, after = total // 2, total - total // 2
            if axis == 0 and extra_depth_pad == "front":
                before, after = after, before
        else:
            count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - k) / s) + 1
            if ceil_mode and (count - 1) * s >= n + p:
                count -= 1
        windows = []
        for start in range(-before, count * s - before, s):
            held = [i for i in range(start, start + k) if 0 <= i < n]
            padded = [i for i in range(start, start + k) if i < n + after]
            windows.append((held, len(padded if count_include_pad else held)))
        if not windows or (divisor_override is None and any(size == 0 for _, size in windows)):
            return None
        axes.append(windows)
    total = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        for axis, windows in enumerate(axes, -3):
            total = np.stack([total.take(held, axis).sum(axis) for held, _ in windows], axis)
    d, h, w = (np.array([size for _, size in windows]) for windows in axes)
    return total / (divisor_override or d[:, None, None] * h[:, None] * w)


def pool(
    x,
    axes,
    kernel_size=None,
    stride=None,
    mode="mean",
    padding=None,
    ceil_mode=False,
    count_include_pad=True,
    output_size=None,
):
    """One number for each of `axes`. Extremes keep the dtype. None where there is no result."""
    out = x.astype(np.float64) if mode == "mean" else x
    for at, axis in enumerate(axes):
        n = x.shape[axis]
        if output_size:
            o = output_size[at]
            windows = [(i * n // o, -(-(i + 1) * n // o)) for i in range(o)]
        else:
            k, s, p = kernel_size[at], (stride or kernel_size)[at], padding[at] if padding else 0
            count = (math.ceil if ceil_mode else math.floor)((n + 2 * p - k) / s) + 1
            windows = [(i, min(i + k, n + p)) for i in range(-p, min(count * s - p, n), s)]
        if not windows:
            return None
        parts = []
        for start, stop in windows:
            held = out.take(range(max(start, 0), min(stop, n)), axis)
            size = stop - start if count_include_pad else held.shape[axis]
            with np.errstate(invalid="ignore"):
                parts.append(held.sum(axis) / size if mode == "mean" else getattr(held, mode)(axis))
        out = np.stack(parts, axis)
    return out


class WaveFlow:
    """One item at a time, with no caches and nothing folded."""

    def __init__(self, config, weights):
        self.layout = config.model
        self.weights = {name: array.astype(np.float64) for name, array in weights.items()}
        self.rows = self.layout.n_group

    def order(self, flow):
        rows = list(range(self.rows))
        half = self.rows // 2
        return (
            rows[::-1] if flow < self.layout.n_flows // 2 else rows[:half][::-1] + rows[half:][::-1]
        )

    def upsample(self, mel):
        for stage, f in enumerate(self.layout.upsample_factors):
            kernel = self.weights[f"encoder.{stage}.weight"][0, 0]
            bands, frames = mel.shape
            full = np.zeros((bands + 2, (frames + 1) * f))
            for p, q in itertools.product(range(3), range(2 * f)):
                full[p : p + bands, q : q + frames * f : f] += mel * kernel[p, q]
            mel = (
                full[1:-1, f // 2 : full.shape[1] - f // 2] + self.weights[f"encoder.{stage}.bias"]
            )
            mel = np.where(mel < 0, 0.4 * mel, mel)
        return mel

    def pointwise(self, name, x):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return np.tensordot(weight[:, :, 0, 0], x, 1) + bias[:, None, None]

    def network(self, flow, x, condition):
        cycle = {8: [1], 16: [1], 32: [1, 2, 4], 64: [1, 2, 4, 8, 16]}.get(self.rows)
        heights = itertools.cycle(cycle or [1, 2, 4, 8, 16, 32, 64])
        kh, kw = self.layout.kernel_size
        h, skip = self.pointwise(f"decoder.{flow}.input_proj", x[None]), 0
        for layer, dh in zip(range(8), heights, strict=False):
            name, dw = f"decoder.{flow}.resnet.{layer}", 2**layer
            left = math.ceil((kw - 1) * dw / 2)
            padded = np.pad(h, ((0, 0), ((kh - 1) * dh, 0), (left, (kw - 1) * dw - left)))
            a = self.pointwise(f"{name}.condition_proj", condition)
            a += self.weights[f"{name}.conv.bias"][:, None, None]
            for p, q in itertools.product(range(kh), range(kw)):
                part = padded[:, p * dh :, q * dw :][:, : x.shape[0], : x.shape[1]]
                a += np.tensordot(self.weights[f"{name}.conv.weight"][:, :, p, q], part, 1)
            content, gate = np.split(a, 2)
            gated = np.tanh(content) / (1 + np.exp(-gate))
            residual, more = np.split(self.pointwise(f"{name}.out_proj", gated), 2)
            h, skip = h + residual, skip + more
        return self.pointwise(f"decoder.{flow}.output_proj", skip)

    def encode(self, audio, mel):
        n = len(audio) // self.rows * self.rows
        x = audio[:n].astype(np.float64).reshape(-1, self.rows).T
        condition = self.upsample(mel)[:, :n].reshape(len(mel), -1, self.rows).transpose(0, 2, 1)
        log_det = 0.0
        for flow in range(self.layout.n_flows):
            s, t = self.network(flow, x[:-1], condition[:, 1:])
            x = np.concatenate([x[:1], x[1:] * np.exp(s) + t])[self.order(flow)]
            condition, log_det = condition[:, self.order(flow)], log_det + s.sum()
        return x.T.ravel(), log_det
