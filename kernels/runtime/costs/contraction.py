"""What einsum's planner weighs. Times are in nanoseconds on one core."""

from tensorserve.kernels.runtime.costs import Fitted, Share, Threshold

# Reordering axes with NumPy.
COPY_CALL: Fitted = 6000
"""Mostly that a copy cannot be part of a graph, so the steps around it run apart."""
COPY_PASS_SHARE: Share = 0.5
"""Copying an element of a contiguous run, as a share of `pass_time`."""
STRIDED_COPY: Fitted = 0.3
"""More for each element, when the innermost axis changes."""
LONG_STRIDED_COPY: Fitted = 0.6
"""Instead, when the lines that one run reads no longer stay in the first cache."""
LONG_STRIDED_RUN: Threshold = 1024
"""The elements in such a run."""
ALIASED_COPY: Fitted = 1.8
"""Instead, when the stride is a multiple of `ALIASED_STRIDE`."""

# Transposing stacks of matrices with ONNX Runtime.
THREADED_SWAP_MATRIX: Fitted = 650
"""A session with threads wakes them for every matrix that it transposes."""
SHARED_SWAP: Fitted = 0.2
"""The part of an element's time that ONNX Runtime's threads divide among them."""

# Arithmetic.
REPEAT_PASS_SHARE: Share = 0.5
"""Writing an element of a repeated row, as a share of `pass_time`."""
SHARED_BROADCAST: Share = 0.6
"""The share of a broadcast product that ONNX Runtime's threads take; they skip some forms."""
BLOCK_NODES: Threshold = 5
"""The nodes that summing in blocks adds."""
SCAN_AND_CAST: Fitted = 1.5
"""Finding the range of integers and turning them into floats, for each one."""
SCAN_NODES: Threshold = 12
"""The fixed part of that, in nodes."""
INTEGER_WORK: Threshold = 8
"""The floating-point operations that one on integers counts as."""
TABLE_LAST_SHRINKAGE: Threshold = 4
"""A complex product's parts are combined afterwards if it is this much smaller than its factors."""

# Searching for an order and for arrangements.
EXHAUSTIVE_OPERANDS: Threshold = 4
"""Up to here every order is tried."""
SEARCH_OPERANDS: Threshold = 8
"""Up to here dynamic programming finds the order, and several drafts are kept."""
SEARCH_WORK: Threshold = 20_000_000
"""Below this a better order saves less time than finding it takes."""
GREEDY_PAIRS: Threshold = 60_000
"""The most pairs that the greedy search weighs."""
HUB_OPERANDS: Threshold = 64
"""A label in more operands than this suggests too many pairs, and says little about any."""
SEARCHED_AXES: Threshold = 8192
"""With more axes than this in all steps together, arrangements are not searched for."""
DRAFTS: Threshold = 3
"""A step's cheapest arrangement may leave its result in an order that costs later steps more."""
DRAFT_NANOSECONDS: Threshold = 15_000
"""What the steps so far must take for it to be worth keeping more than one draft."""
GOOD_ENOUGH: Share = 1.3
"""An arrangement within this factor of the least possible time ends the search."""
LEAST_PASS_SHARE: Share = 1 / 3
"""Touching an element once in that least time, as a share of `pass_time`."""
TRIVIAL_NODES: Threshold = 4
"""A step that takes less than this many nodes is not wanted in a second order."""
OUTER_PRODUCT_GROWTH: Threshold = 4
"""With nothing to sum, a matrix product is tried for a result this much larger than its factors."""
PARTIAL_SUM_SHRINKAGE: Threshold = 2
"""Summing only some of a pair's axes is tried if that leaves this many times fewer elements."""
WORK_PER_NANOSECOND: Threshold = 100
"""What a core does in the units of `Cost.work`."""
PLANNING_OPERAND: Fitted = 200_000
"""Planning, for each operand of a new equation."""
PLANNING_PAIR: Fitted = 8000
"""Weighing one pair of tensors in the search for an order."""

# Joining steps, and cutting one into pieces.
JOINED_STEPS: Threshold = 16
"""The most in one graph. A longer one opens slowly, and seldom serves another equation."""
LONGEST_PIECE_NANOSECONDS: Threshold = 50_000_000
"""A cancelled step stops after the pieces in progress."""
MOST_TEMPORARY_TILES: Threshold = 8
"""What a piece may make and discard, in `TILE_BYTES`."""
SPILL: Fitted = 0.012
"""Each temporary byte, each time that the temporaries double beyond `TILE_BYTES`."""
SPILL_DOUBLINGS: Threshold = 5
"""After these, they have outgrown the last cache."""
WHOLE_SPILL_SHARE: Share = 0.5
"""A whole run has the caches of all threads, and loses this share of that time."""
PARTIAL_SUMS_SHARE: Share = 0.25
"""The most that the pieces' partial sums may hold, as a share of the larger operand."""
PARTIAL_SUM: Fitted = 0.3
"""Storing and adding one element of a partial sum."""
