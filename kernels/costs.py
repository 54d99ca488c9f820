"""Rough times in nanoseconds on one core, for choosing between lowerings.

They were measured with ONNX Runtime's AVX2 kernels. Only their ratios matter, and a poor
estimate costs time but never changes which answers are right. Choosing by estimate, not by
timing, makes the same call give the same bits every time.
"""

from tensorserve.kernels.arrays import DType

NODE = 2500
"""Feeding and dispatching one node."""
INNER_LOOP = 10
"""Starting one contiguous run of a copy or of a broadcast."""
_MATRIX = 150
_MULTIPLY_ADD = 0.024


def pass_time(dtype: DType) -> float:
    """Reading and writing one element, in cache."""
    return 0.06 * dtype.itemsize


def matmul_time(batch: int, rows: int, inner: int, columns: int, dtype: DType) -> float:
    if dtype.kind != "f":
        return batch * (_MATRIX + rows * columns * (2 + inner * 0.04 * dtype.itemsize))
    width = dtype.itemsize / 4
    if width == 1 and min(rows, columns) == 1:
        # Only float32 has kernels for a matrix times a vector.
        return batch * (_MATRIX + rows * columns * (0.13 * inner + (1 if columns == 1 else 0.1)))
    lanes = 32 // dtype.itemsize
    padded = -(-columns // lanes) * lanes
    # A product narrower than two vector registers runs at half speed.
    arithmetic = rows * inner * max(padded, 2 * lanes) * _MULTIPLY_ADD
    return batch * (_MATRIX + width * (arithmetic + 0.2 * (inner + rows / 2) * padded))
