"""Every tuned constant, and the rough times from which lowerings are chosen.

This module has what the kernels share, and each kernel has a module beside it. Times are in
nanoseconds on one core, with ONNX Runtime's AVX2 kernels. Only their ratios matter, and a poor
estimate costs time but never changes which answers are right. Choosing by estimate, not by
timing, makes the same call give the same bits every time.

`python -m benchmarks.fit_costs` measures the `Fitted` constants again.
"""

from typing import Annotated, TypeAlias

from tensorserve.kernels.arrays import DType

Fitted: TypeAlias = Annotated[float, "fitted"]
"""A time, or a factor of one, that a measurement can give."""
Threshold: TypeAlias = Annotated[int, "threshold"]
"""A size or count that was chosen, or that ONNX Runtime sets."""
Share: TypeAlias = Annotated[float, "threshold"]
"""A proportion that was chosen."""

TILE_BYTES: Threshold = 1024 * 1024
"""Small enough to stay in cache, large enough for the Python between tiles not to count."""
PARALLEL_NANOSECONDS: Fitted = 130_000
"""What it costs to hand tiles to a sleeping thread and to collect them."""
PIECE_NANOSECONDS: Fitted = 70_000
"""The Python around one tile's run, during which other threads may have to wait for the GIL."""
SHORT_JOB_THREADS: Threshold = 4
"""The most of ONNX Runtime's threads that share a whole run."""
LONGEST_WHOLE_RUN: Threshold = 30
"""In units of `PARALLEL_NANOSECONDS`. A longer job is cut, so that it can be cancelled."""
THREADED_RUN_SHARE: Share = 0.25
"""Of `PARALLEL_NANOSECONDS`: the least work for which ONNX Runtime's own threads are woken."""
UNEVEN_SHARE: Share = 0.25
"""How far short of a whole round of tiles an axis may fall and still be cut alone."""
SHORT_AXIS: Threshold = 4
"""Fewer entries than this cannot be shared evenly among threads."""

NODE: Fitted = 2500
"""Feeding and dispatching one node."""
INNER_LOOP: Fitted = 12
"""Starting one contiguous run of a broadcast."""
COPY_LOOP: Fitted = 7
"""Starting one contiguous run of a copy."""
PASS_BYTE: Fitted = 0.06
"""Reading and writing one byte, in cache."""

FLOAT_PRODUCT_BYTE: Fitted = 0.006
"""One multiply-add in a large matrix product, for each byte of the type."""
INT32_PRODUCT: Fitted = 0.15
INT64_PRODUCT: Fitted = 0.49
INTEGER_MATRIX: Fitted = 20
"""Starting one product of integer matrices."""
INTEGER_PACKING_BYTE: Fitted = 0.08
INTEGER_OUTPUT: Fitted = 0.6

REGISTER_BYTES: Threshold = 32
MATRIX: Fitted = 160
"""Starting one product of float matrices."""
PACKING_BYTE: Fitted = 0.035
"""Packing the right matrix."""
FEW_ROWS: Threshold = 3
FEW_ROWS_PACKING: Fitted = 0.04
"""More for each packed element, where fewer than `FEW_ROWS` rows use it."""
TRANSPOSED_PACKING: Fitted = 0.25
"""For each element of a transposed left matrix, once for every `PACKED_COLUMNS`."""
PACKED_COLUMNS: Threshold = 128
HALF_PANEL_TERM: Fitted = 0.12
OUTPUT_BYTE: Fitted = 0.02
RAGGED_ROW: Fitted = 2.5
"""Storing a row that ends inside a register."""

VECTOR: Fitted = 128
"""Starting one product of a matrix and a vector."""
VECTOR_TERM: Fitted = 0.3
VECTOR_PRODUCT: Fitted = 0.09
DOT_OUTPUT: Fitted = 0.4
RAGGED_DOT_OUTPUT: Fitted = 0.5
RAGGED_VECTOR_TERM: Fitted = 2

FLOAT64_SUM_ROW: Fitted = 1.5
FLOAT64_SUM_TERM: Fitted = 0.22

ALIASED_STRIDE: Threshold = 512
"""Addresses this many bytes apart share a few cache sets, and evict each other."""
ALIASED_LINES: Threshold = 16
"""How many such addresses the cache holds."""
SWAP_MATRIX: Fitted = 100
"""Starting to transpose one matrix."""
SWAP: Fitted = 0.25
"""Transposing an element of up to four bytes. Only those have a blocked vector kernel."""
SWAP_BLOCK: Threshold = 4
THIN_SWAP: Fitted = 0.4
"""Instead, when a side is shorter than that kernel's block."""
ALIASED_SWAP: Fitted = 0.55
BYTE_SWAP_BLOCK: Threshold = 8
BYTE_SWAP: Fitted = 0.07
WIDE_SWAP: Fitted = 0.9
"""Transposing an element of eight bytes."""
THIN_WIDE_SIDE: Threshold = 32
THIN_WIDE_SWAP: Fitted = 0.5
"""Instead, when a side is so short that all its lines stay in the first cache."""
ALIASED_WIDE_SWAP: Fitted = 3.5


def pass_time(dtype: DType) -> float:
    """Reading and writing one element, in cache."""
    return PASS_BYTE * dtype.itemsize


def multiply_add_time(dtype: DType) -> float:
    """In a large matrix product."""
    if dtype.kind == "f":
        return FLOAT_PRODUCT_BYTE * dtype.itemsize
    return INT32_PRODUCT if dtype.itemsize == 4 else INT64_PRODUCT


def matmul_time(
    batch: int,
    rows: int,
    inner: int,
    columns: int,
    dtype: DType,
    transposed: tuple[bool, bool] = (False, False),
) -> float:
    peak, size = multiply_add_time(dtype), dtype.itemsize
    if dtype.kind != "f":
        packing = INTEGER_PACKING_BYTE * size * inner * (rows + columns) * (min(rows, columns) > 1)
        return batch * (INTEGER_MATRIX + packing + rows * columns * (INTEGER_OUTPUT + inner * peak))
    left_transposed, right_transposed = transposed
    # Only float32 has kernels for a matrix times a vector.
    if size == 4 and rows == 1 and not left_transposed:
        return batch * _vector_time(columns, inner, by_dots=right_transposed)
    if size == 4 and columns == 1 and not right_transposed:
        return batch * _vector_time(rows, inner, by_dots=not left_transposed)
    # The right matrix is packed in panels two registers wide. Half a panel runs at half speed.
    lanes = REGISTER_BYTES // size
    padded, panels = -(-columns // lanes) * lanes, -(-columns // (2 * lanes)) * 2 * lanes
    packing = inner * panels * (PACKING_BYTE * size + FEW_ROWS_PACKING * (rows < FEW_ROWS))
    if left_transposed:
        packing += TRANSPOSED_PACKING * rows * inner * -(-columns // PACKED_COLUMNS)
    row = inner * (padded * peak + HALF_PANEL_TERM * (padded < panels))
    row += OUTPUT_BYTE * size * padded + RAGGED_ROW * (columns < padded)
    return batch * (MATRIX + packing + rows * row)


def _vector_time(outputs: int, inner: int, by_dots: bool) -> float:
    lanes = REGISTER_BYTES // 4
    if by_dots:
        ragged = outputs * (DOT_OUTPUT + RAGGED_DOT_OUTPUT * (inner % lanes > 0))
    else:
        ragged = inner * RAGGED_VECTOR_TERM * (outputs % lanes > 0)
    return VECTOR + inner * (VECTOR_TERM + VECTOR_PRODUCT * outputs) + ragged


def is_aliased(lines: int, stride: int, dtype: DType) -> bool:
    return lines > ALIASED_LINES and stride * dtype.itemsize % ALIASED_STRIDE == 0


def transpose_time(matrices: int, rows: int, columns: int, dtype: DType) -> float:
    short, long = sorted((rows, columns))
    if dtype.itemsize == 1:
        each = SWAP if short < BYTE_SWAP_BLOCK else BYTE_SWAP
    elif dtype.itemsize <= 4:
        each = THIN_SWAP if short < SWAP_BLOCK else SWAP
        each = ALIASED_SWAP if is_aliased(short, long, dtype) else each
    elif is_aliased(short, long, dtype) or is_aliased(short, rows, dtype):
        each = ALIASED_WIDE_SWAP
    else:
        each = THIN_WIDE_SWAP if short <= THIN_WIDE_SIDE else WIDE_SWAP
    return 2 * NODE + matrices * (SWAP_MATRIX + rows * columns * each)


def sum_time(outer: int, length: int, inner: int, dtype: DType) -> float:
    """Summing the middle axis, as `kernels.sums` does it."""
    if inner > 1:
        return matmul_time(outer, 1, length, inner, dtype)
    if dtype.kind == "f" and dtype.itemsize == 8:
        return outer * (FLOAT64_SUM_ROW + FLOAT64_SUM_TERM * length)
    return matmul_time(1, outer, length, 1, dtype)
