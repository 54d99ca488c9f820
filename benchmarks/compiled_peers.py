"""OpenVINO and JAX on the CPU, each compiled for the one shape that it is timed on."""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np
import openvino
from openvino import opset13 as ops

from benchmarks.pool_peers import Windows
from tensorserve.kernels.runtime import get_runtime

Call = Callable[[], np.ndarray]

jax.config.update("jax_enable_x64", True)


def _openvino(build: Callable, arrays: list[np.ndarray], result: np.dtype) -> Call:
    inputs = [ops.parameter(list(array.shape), array.dtype) for array in arrays]
    output = ops.convert(build(*[ops.convert(each, np.float32) for each in inputs]), result)
    # It would otherwise compute in bfloat16 where it can.
    options = {"INFERENCE_PRECISION_HINT": "f32"}
    options["INFERENCE_NUM_THREADS"] = get_runtime().config.threads
    model = openvino.Core().compile_model(openvino.Model([output], inputs), "CPU", options)
    request = model.create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]


def openvino_pool(windows: Windows, x: np.ndarray) -> Call | None:
    """None for what float32 does not hold, since it computes in nothing wider."""
    if not np.can_cast(x.dtype, np.float32):
        return None
    count, averages = len(windows.axes), windows.mode == "mean"
    others = [axis for axis in range(x.ndim) if axis not in windows.axes]
    order = others + windows.axes

    def pool(planes):
        if not windows.kernel:
            size = np.array(windows.output_size)
            if averages:
                return ops.adaptive_avg_pool(planes, size).output(0)
            return ops.adaptive_max_pool(planes, size, "i32").output(0)
        pads = windows.padding, windows.padding
        if averages:
            return ops.avg_pool(planes, windows.stride, *pads, windows.kernel, False).output(0)
        return ops.max_pool(planes, windows.stride, [1] * count, *pads, windows.kernel).output(0)

    def build(value):
        shape = [1, -1, *[x.shape[axis] for axis in windows.axes]]
        planes = ops.reshape(ops.transpose(value, np.array(order)), np.array(shape), False)
        if windows.mode == "min":
            pooled = ops.negative(pool(ops.negative(planes))).output(0)
        else:
            pooled = pool(planes)
        shape = [*[x.shape[axis] for axis in others], *list(pooled.shape)[2:]]
        return ops.transpose(ops.reshape(pooled, np.array(shape), False), np.argsort(order))

    widens = averages and x.dtype.kind != "f"
    return _openvino(build, [x], np.dtype(np.float32) if widens else x.dtype)


def openvino_einsum(equation: str, operands: list[np.ndarray]) -> Call | None:
    """None but for float16 and float32, which alone it computes as NumPy does."""
    if operands[0].dtype.char not in "ef":
        return None
    return _openvino(
        lambda *inputs: ops.einsum(list(inputs), equation), operands, operands[0].dtype
    )


def jax_einsum(equation: str, operands: list[np.ndarray]) -> Call:
    compiled = jax.jit(partial(jax.numpy.einsum, equation))
    held = [jax.device_put(operand, jax.devices("cpu")[0]) for operand in operands]
    return lambda: np.asarray(compiled(*held))
