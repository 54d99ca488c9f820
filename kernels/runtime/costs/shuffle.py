"""The constants of `kernels.shuffle`."""

from tensorserve.kernels.runtime.costs import Fitted, Share, Threshold

GATHER_BLOCK: Fitted = 8
"""Starting the copy of one block."""
GATHER_BYTE: Fitted = 0.05
GATHER_WORD: Fitted = 0.7
"""Moving one word by an index of its own."""
TRANSPOSED_BYTE: Fitted = 0.3
"""Two transposes, and the move of blocks between them."""

DRAW_INDEX: Fitted = 50
"""Drawing one index of a permutation that is too long for the caches."""
SCATTER_INDEX: Fitted = 8
"""Checking or inverting one such index."""

GATHER_MIN_WORDS: Threshold = 10
"""Gather pays about as much to start a block as GatherElements does to move so many words."""
FEW_BLOCKS: Threshold = 4096
"""Gather moves so many in the time it takes to prepare indices and tiles."""
NARROW_WORD_BYTES: Threshold = 2
"""Words up to this size are quicker to transpose than to move singly."""
TRANSPOSED_ROWS: Threshold = 16
"""The transpose has a vector kernel for blocks eight wide, so each side should hold a few."""
SHORT_ROW_WORDS: Threshold = 64
"""Shorter rows are joined before they are transposed."""
STREAMED_BLOCK_SHARE: Share = 1 / 16
"""Of the bytes moved in blocks, what counts against a tile: copies gain nothing from small ones."""
