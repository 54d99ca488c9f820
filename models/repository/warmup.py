"""The `model_warmup` samples of a configuration."""

import math
import struct
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import CancelledError, ModelError, TensorserveError, excerpt
from tensorserve.kernels.operation import Operation
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository import layout
from tensorserve.models.repository.effective_config import DTYPES, overruled
from tensorserve.models.repository.kind import Source

_LENGTH = struct.Struct("<I")


def warm_up(operation: Operation[Any], source: Source, runtime: Runtime) -> None:
    for sample in source.config.model_warmup:
        if not sample.batch_size:
            claim = f"has the warm-up {excerpt(sample.name)}"
            overruled(source.name, claim, "with no batch_size it is skipped, as in Triton")
            continue
        try:
            tensors = sample_tensors(sample, source, runtime)
            for _ in range(max(1, sample.count)):
                check_cancelled()
                operation.plan(tensors, {}, runtime).run()
        except CancelledError:
            raise
        except TensorserveError as error:
            raise ModelError(f"the warm-up {excerpt(sample.name)} failed: {error}") from None


def sample_tensors(sample: Any, source: Source, runtime: Runtime) -> dict[str, Array]:
    """One request. A sample describes one row, which is repeated to fill its batch."""
    rows = (sample.batch_size,) if source.config.max_batch_size else ()
    tensors = {}
    for name, given in sorted(sample.inputs.items()):
        dtype, shape = DTYPES.get(given.data_type), tuple(given.dims)
        if dtype is None or min(shape, default=0) < 0 or not given.WhichOneof("input_data_type"):
            raise ModelError(
                f"{excerpt(name)} needs a data_type, dims without -1, and one of zero_data, "
                "random_data and input_data_file"
            )
        if math.prod(rows + shape) * dtype.itemsize > runtime.config.max_intermediate_bytes:
            raise ModelError(f"{excerpt(name)} is larger than TENSORSERVE_MAX_INTERMEDIATE_BYTES")
        if given.HasField("input_data_file"):
            content = layout.read_inside(source.version.parent / "warmup", given.input_data_file)
            row = _decode(content, dtype, math.prod(shape), given.input_data_file).reshape(shape)
        elif dtype.hasobject:
            row = np.full(shape, "", object)
        elif given.HasField("random_data"):
            # Random bytes would be NaN, and indices beyond any table.
            drawn = np.random.default_rng(0).random(shape, np.float32)
            row = np.asarray(drawn.round() if dtype.kind in "biu" else drawn, dtype)
        else:
            row = np.zeros(shape, dtype)
        tensors[name] = np.broadcast_to(row, rows + shape).copy()
    return tensors


def _decode(content: bytes, dtype: DType, count: int, file: str) -> Array:
    try:
        if not dtype.hasobject:
            return np.frombuffer(content, dtype, count)
        strings, start = [], 0
        for _ in range(count):
            [length] = _LENGTH.unpack_from(content, start)
            strings.append(struct.unpack_from(f"{length}s", content, start + _LENGTH.size)[0])
            start += _LENGTH.size + length
        return np.array([each.decode() for each in strings], object)
    except (ValueError, struct.error):
        what = "UTF-8 strings, each after its length" if dtype.hasobject else f"{dtype} values"
        raise ModelError(f"{excerpt(file)} does not hold {count} {what}") from None
