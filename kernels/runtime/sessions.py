"""An open graph, and the ways to run it on the CPU."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeAlias

import onnxruntime as ort

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.runtime.faults import explain
from tensorserve.kernels.runtime.tensors import DeviceTensor, Tensor, host_array, host_value

Feeds: TypeAlias = Mapping[Any, Any]
"""Tensors by name. Arrays must be contiguous."""


class Session:
    """Every failure is raised as `faults.explain` gives it."""

    def __init__(self, onnx: ort.InferenceSession) -> None:
        self.onnx = onnx
        # The wrapper's checks are made again beneath it, and take a third of a small run's time.
        self._run: Callable[..., list[Array]] = onnx._sess.run
        # Kept only to open the model again on another provider.
        onnx._model_bytes = None

    def run(
        self, outputs: Sequence[str], feeds: Feeds, options: ort.RunOptions | None = None
    ) -> list[Array]:
        try:
            return self._run(outputs, feeds, options)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise explain(error) from None

    def run_bound(
        self,
        outputs: Sequence[str],
        feeds: Feeds,
        resident: Collection[str],
        options: ort.RunOptions | None = None,
    ) -> list[Tensor]:
        """Leaves the `resident` outputs on the device. Takes bfloat16, but no strings."""
        try:
            return list(map(host_array, self._run_values(outputs, feeds, {}, options)))
        except Exception as error:
            raise explain(error) from None

    def _run_values(
        self,
        outputs: Sequence[str],
        feeds: Feeds,
        places: Mapping[str, tuple[str, int]],
        options: ort.RunOptions | None,
    ) -> list[ort.OrtValue]:
        """`places` has the device and its index for each output that is not to come to the host."""
        binding = self.onnx.io_binding()
        for name, x in feeds.items():
            value = x.value if isinstance(x, DeviceTensor) else host_value(x)
            binding.bind_ortvalue_input(name, value)
        for name in outputs:
            binding.bind_output(name, *places.get(name, ()))
        self.onnx.run_with_iobinding(binding, options)
        # Each output keeps its binding alive, and with it whatever is still bound.
        binding.clear_binding_inputs()
        return list(binding.get_outputs())

    def run_into(
        self, outputs: Sequence[str], feeds: Feeds, out: Array, shape: Shape
    ) -> list[Array]:
        """Write the first output into the contiguous `out`, and return the others."""
        written, *returned = outputs
        try:
            binding = self.onnx.io_binding()
            for name, array in feeds.items():
                binding.bind_cpu_input(name, array)
            binding.bind_output(written, "cpu", 0, out.dtype, shape, out.ctypes.data)
            for name in returned:
                binding.bind_output(name)
            self.onnx.run_with_iobinding(binding)
        except Exception as error:
            raise explain(error) from None
        return [value.numpy() for value in binding.get_outputs()[1:]] if returned else []
