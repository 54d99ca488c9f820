"""The constants of `models.waveflow`."""

from tensorserve.kernels.runtime.costs import Share, Threshold

TILE_ELEMENTS: Threshold = 98_304
"""Hidden values in one row of a tile: a few such tensors fit a core's cache."""
MIN_TILE_ELEMENTS: Threshold = 12_288
"""With fewer, the Python around a tile outweighs its arithmetic."""
WINOGRAD_MIN_CHANNELS: Threshold = 24
"""With fewer, the transforms cost more than the multiplications that they save."""
INT8_PAIRS_MIN_CHANNELS: Threshold = 64
"""With fewer, the sums that pairs of rows need cost more than the 8-bit products that they save."""
ALL_ROWS_MEMORY: Share = 0.5
"""A GPU encodes all rows at once while that fits this part of its memory, and then row by row."""
