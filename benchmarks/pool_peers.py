"""What `pool` computes, as a user of each other library would write it."""

import math
from collections.abc import Callable

import numpy as np
import onnx
import scipy.ndimage
import skimage.measure
import torch

from tensorserve.kernels.runtime import Graph


class Windows:
    """A call's parameters, with one number for each pooled axis."""

    def __init__(self, rank: int, parameters: dict) -> None:
        self.mode, self.output_size = parameters.get("mode", "mean"), parameters.get("output_size")
        self.kernel = parameters.get("kernel_size")
        count = len(self.kernel or self.output_size)
        self.rank, self.axes = rank, list(parameters.get("axes", range(rank - count, rank)))
        if self.kernel:
            self.stride = np.broadcast_to(parameters.get("stride", self.kernel), count).tolist()
            self.padding = np.broadcast_to(parameters.get("padding", 0), count).tolist()

    def on_every_axis(self, numbers: list[int], elsewhere: int) -> list[int]:
        own = dict(zip(self.axes, numbers, strict=True))
        return [own.get(axis, elsewhere) for axis in range(self.rank)]


def pytorch(windows: Windows) -> Callable[[torch.Tensor], torch.Tensor]:
    count, mode = len(windows.axes), windows.mode
    name = f"{'adaptive_' * (not windows.kernel)}{'avg' if mode == 'mean' else 'max'}_pool{count}d"
    function, last = getattr(torch.nn.functional, name), list(range(-count, 0))
    sizes = [windows.kernel, windows.stride, windows.padding] if windows.kernel else None

    def pool(x: torch.Tensor) -> torch.Tensor:
        given = x.dtype
        takes_integers = mode != "mean" and count > 1 and windows.kernel
        if not takes_integers and not x.is_floating_point():
            x = x.float() if x.itemsize <= 2 else x.double()
        # An image's channels stay last in memory, for which PyTorch has vector kernels.
        moved = x.movedim(windows.axes, last)
        planes = moved.reshape(1, -1, *moved.shape[-count:])
        flip = torch.neg if x.is_floating_point() else torch.bitwise_not
        out = function(flip(planes) if mode == "min" else planes, *sizes or [windows.output_size])
        out = flip(out) if mode == "min" else out
        out = out if mode == "mean" else out.to(given)
        return out.reshape(*moved.shape[:-count], *out.shape[2:]).movedim(last, windows.axes)

    return pool


def max_pool_model(windows: Windows, x: np.ndarray, fixed: bool) -> tuple[bytes, list[int]]:
    """With the shape to feed it. Its vector kernel takes float32 on two or three axes, so whatever
    float32 holds is cast. With the shape `fixed`, ONNX Runtime may block the channels."""
    first = min(windows.axes)
    unit = [1] * (x.ndim - first == 1)
    shape = [1, math.prod(x.shape[:first]), *unit, *x.shape[first:]]
    graph = Graph()
    value = graph.cast(graph.input(x.dtype, "x0"), x.dtype if x.itemsize > 2 else np.dtype("f4"))
    value = graph.op("Neg", value) if windows.mode == "min" else value
    value = graph.op(
        "MaxPool",
        value,
        kernel_shape=unit + windows.on_every_axis(windows.kernel, 1)[first:],
        strides=unit + windows.on_every_axis(windows.stride, 1)[first:],
        pads=([0] * len(unit) + windows.on_every_axis(windows.padding, 0)[first:]) * 2,
    )
    value = graph.op("Neg", value) if windows.mode == "min" else value
    model = onnx.load_from_string(graph.finish(graph.cast(value, x.dtype)).serialize())
    for length in shape if fixed else ():
        model.graph.input[0].type.tensor_type.shape.dim.add().dim_value = length
    return model.SerializeToString(), shape


def scientific(windows: Windows, x: np.ndarray) -> Callable[[], np.ndarray] | None:
    """scikit-image for blocks, SciPy for sliding windows. Neither has PyTorch's adaptive ones."""
    if not windows.kernel:
        return None
    kernel = tuple(windows.on_every_axis(windows.kernel, 1))
    dtype = np.float32 if x.itemsize <= 2 else np.float64
    if windows.stride == windows.kernel:
        return lambda: skimage.measure.block_reduce(
            x, kernel, np.mean, func_kwargs={"dtype": dtype}
        )
    kept = tuple(slice(None, None, step) for step in windows.on_every_axis(windows.stride, 1))
    return lambda: np.ascontiguousarray(
        scipy.ndimage.uniform_filter(x, kernel, dtype, "constant")[kept]
    )
