"""Rough times in nanoseconds on one core, for choosing between lowerings.

They were fitted to ONNX Runtime's AVX2 kernels. Only their ratios matter, and a poor
estimate costs time but never changes which answers are right. Choosing by estimate, not by
timing, makes the same call give the same bits every time.
"""

from tensorserve.kernels.arrays import DType

TILE_BYTES = 1024 * 1024
"""Small enough to stay in cache, large enough for the Python between tiles not to count."""
PARALLEL_NANOSECONDS = 130_000
"""What it costs to hand tiles to a sleeping thread and to collect them."""
PIECE_NANOSECONDS = 70_000
"""The Python around one tile's run, during which other threads may have to wait for the GIL."""
SHORT_JOB_THREADS = 4
LONGEST_WHOLE_RUN = 30
"""In units of `PARALLEL_NANOSECONDS`. A longer job is cut, so that it can be cancelled."""
THREADED_RUN_SHARE = 0.25
"""Of `PARALLEL_NANOSECONDS`: what it takes to wake ONNX Runtime's own threads."""

NODE = 2500
"""Feeding and dispatching one node."""
INNER_LOOP = 12
"""Starting one contiguous run of a broadcast."""
COPY_LOOP = 7
"""Starting one contiguous run of a copy."""
_MATRIX = 160


def pass_time(dtype: DType) -> float:
    """Reading and writing one element, in cache."""
    return 0.06 * dtype.itemsize


def multiply_add_time(dtype: DType) -> float:
    """In a large matrix product."""
    if dtype.kind == "f":
        return 0.006 * dtype.itemsize
    return 0.15 if dtype.itemsize == 4 else 0.49


def matmul_time(
    batch: int,
    rows: int,
    inner: int,
    columns: int,
    dtype: DType,
    transposed: tuple[bool, bool] = (False, False),
) -> float:
    peak = multiply_add_time(dtype)
    if dtype.kind != "f":
        packing = 0.08 * dtype.itemsize * inner * (rows + columns) * (min(rows, columns) > 1)
        return batch * (20 + packing + rows * columns * (0.6 + inner * peak))
    # Only float32 has kernels for a matrix times a vector.
    if dtype.itemsize == 4 and rows == 1 and not transposed[0]:
        return batch * _vector_time(columns, inner, by_dots=transposed[1])
    if dtype.itemsize == 4 and columns == 1 and not transposed[1]:
        return batch * _vector_time(rows, inner, by_dots=not transposed[0])
    # The right matrix is packed in panels two registers wide. Half a panel runs at half speed.
    lanes = 32 // dtype.itemsize
    padded, panels = -(-columns // lanes) * lanes, -(-columns // (2 * lanes)) * 2 * lanes
    packing = inner * panels * (0.035 * dtype.itemsize + 0.04 * (rows < 3))
    if transposed[0]:
        packing += 0.25 * rows * inner * -(-columns // 128)
    row = inner * (padded * peak + 0.12 * (padded < panels))
    row += 0.02 * dtype.itemsize * padded + 2.5 * (columns < padded)
    return batch * (_MATRIX + packing + rows * row)


def _vector_time(outputs: int, inner: int, by_dots: bool) -> float:
    ragged = outputs * (0.4 + 0.5 * (inner % 8 > 0)) if by_dots else inner * 2 * (outputs % 8 > 0)
    return 0.8 * _MATRIX + inner * (0.3 + 0.09 * outputs) + ragged


def sum_time(outer: int, length: int, inner: int, dtype: DType) -> float:
    """Summing the middle axis, as `kernels.sums` does it."""
    if inner > 1:
        return matmul_time(outer, 1, length, inner, dtype)
    if dtype.kind == "f" and dtype.itemsize == 8:
        return outer * (1.5 + 0.22 * length)
    return matmul_time(1, outer, length, 1, dtype)
