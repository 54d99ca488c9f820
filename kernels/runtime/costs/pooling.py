"""The constants of `kernels.pooling`."""

from tensorserve.kernels.runtime.costs import Fitted, Share, Threshold

# Slices, and the elementwise operators that combine them.
NEAR_BYTES: Threshold = 2**19
"""A tensor up to this size stays in the nearest caches between passes."""
NEAR_PASS: Fitted = 0.5
"""A slice or a sum of such a tensor, as a multiple of `pass_time`."""
FAR_PASS: Fitted = 0.8
SLICE_LINE: Fitted = 4
"""Starting one line of a slice."""
PAD_LINE: Fitted = 9
STRIDED_ELEMENT: Fitted = 1
STRIDED_BLOCK: Fitted = 4.5
GATHER_BLOCK: Fitted = 8
PICKED_INDEX: Fitted = 1.2
"""Computing the place of one tap."""
PICKED_ELEMENT: Fitted = 0.9

# ReduceMax and ReduceMin.
REDUCED_BYTE: Fitted = 0.02
REDUCED_ELEMENT: Fitted = 0.6
"""There is no vector loop down the columns of a lone matrix, or of bytes."""
REDUCED_LINE: Fitted = 1.5

SHORT_BLOCK: Threshold = 16
"""A loop over fewer elements than this is mostly overhead, so a longer one is sought."""

# AveragePool and MaxPool, which have three kernels: global, vector and scalar.
GLOBAL_WINDOW: Fitted = 2
GLOBAL_TAP: Fitted = 0.125
VECTOR_MAX_STRIDE: Threshold = 2
VECTOR_MAX_KERNEL: Threshold = 32
VECTOR_MAX_SPAN: Threshold = 2000
VECTOR_LANES: Threshold = 4
VECTOR_ROW: Fitted = 10
VECTOR_LINE: Fitted = 0.45
VECTOR_LOAD: Fitted = 0.3
VECTOR_RAGGED_LOAD: Fitted = 0.39
VECTOR_TAP: Fitted = 0.065
VECTOR_OUTPUT: Fitted = 0.35
CACHED_LINES: Threshold = 7
"""A window's rows are read side by side, and more than this many evict each other."""
MOST_EVICTION: Share = 3
SCALAR_OUTPUT: Fitted = 3
SCALAR_TAP: Fitted = 0.55
SCALAR_LINE: Fitted = 1.5

CAST_ELEMENT: Fitted = 0.15
SCANNED_BYTE: Fitted = 0.015
"""Looking for a NaN."""

# Matrices of ones and zeros.
MAX_WEIGHTS: Threshold = 2**16
WINDOWS_PER_MATRIX: tuple[Threshold, ...] = (1, 2, 3, 4, 6, 7, 8, 16)
WINDOWS_PER_JOINT_MATRIX: tuple[Threshold, ...] = (1, 2)
"""Where the matrix spans several axes."""
MAX_INDICES: Threshold = 2**16
"""For gathering windows that could be sliced instead."""

# Whole or in tiles.
TEMPORARY_INPUT_SHARE: Share = 0.4
TEMPORARY_OUTPUT_SHARE: Share = 0.7
"""What a pooling holds between its steps, in terms of its input and output."""
RUN_TILES: Threshold = 4
"""The most temporaries of one run, in units of `TILE_BYTES`. Smaller ones end too soon."""
ALL_RUNS_TILES: Threshold = 32
"""Likewise, of all threads together, so that many cores do not take much more memory."""
SPILLING: Share = 1.05
"""How much longer the same work is taken to last in such large tiles."""
THREADED_SHARE: Share = 0.75
"""What ONNX Runtime's threads take of several steps. They leave slices to one thread."""
UNEVEN_PLANES_PER_THREAD: Threshold = 3
"""With this many, it does not matter that planes cannot be shared evenly."""
TILE_EXCESS: Threshold = 4
"""A further axis is cut only where tiles would otherwise be so many times too large."""
LARGEST_PIECE: Threshold = 2**21
"""In elements. Windows that need larger pieces are pooled one axis at a time."""
BETWEEN_PASSES_SHARE: Share = 0.25
"""Of the input's bytes: what those passes may hold between them."""
MOST_SLABS: Threshold = 32
