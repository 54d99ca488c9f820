"""A user's ONNX model, open on a device."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array, contiguous
from tensorserve.kernels.cancellation import current_cancellation
from tensorserve.kernels.runtime.faults import GraphError
from tensorserve.kernels.runtime.gpu import GpuSession
from tensorserve.kernels.runtime.sessions import Session
from tensorserve.kernels.runtime.tensors import Tensor, to_host


class ModelSession:
    """A run raises GraphError if the graph fails on its inputs, DeviceError if the device does,
    DeviceMemoryError or MemoryError if memory runs out, and CancelledError if it is stopped."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.inputs: Sequence[Any] = session.onnx.get_inputs()
        """ONNX Runtime's descriptions: `name`, `type`, `shape`. `optional(...)` may be omitted."""
        self.defaulted_inputs: Sequence[Any] = session.onnx.get_overridable_initializers()
        """Further inputs, for which the graph has a value of its own."""
        self.outputs: Sequence[Any] = session.onnx.get_outputs()
        self.metadata: Mapping[str, str] = session.onnx.get_modelmeta().custom_metadata_map
        self._names = [each.name for each in self.outputs]
        types = {each.type for each in (*self.inputs, *self.defaulted_inputs, *self.outputs)}
        self._has_bfloat16 = any("bfloat16" in name for name in types)
        self._can_leave = isinstance(session, GpuSession) and not any(
            "string" in name or not name.startswith("tensor") for name in types
        )

    def run(
        self, feeds: Mapping[str, Tensor], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Gives all outputs unless some are named. An optional one that is empty is left out."""
        return {name: to_host(x) for name, x in self.run_resident(feeds, (), outputs).items()}

    def run_resident(
        self,
        feeds: Mapping[str, Tensor],
        resident: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> dict[str, Tensor]:
        """As `run`, but the `resident` outputs stay on the device, to be fed to a later run."""
        cancellation, session = current_cancellation.get(), self._session
        names, options = list(outputs or self._names), cancellation.run_options
        given = {name: _laid_out(x) for name, x in feeds.items()}
        results: Sequence[Tensor | None]
        try:
            if self._has_bfloat16 or (resident and self._can_leave):
                results = session.run_bound(names, given, resident, options)
            else:
                results = session.run(names, given, options)
        except GraphError:
            cancellation.check()
            raise
        return {name: x for name, x in zip(names, results, strict=True) if x is not None}


def _laid_out(tensor: Tensor) -> Tensor:
    return contiguous(tensor) if isinstance(tensor, np.ndarray) else tensor
