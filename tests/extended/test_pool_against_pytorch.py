"""pool beside the functions that it follows. Needs PyTorch, whose CPU build is enough."""

import numpy as np
import pytest
from hypothesis import given, settings

from tensorserve import pool
from tests.pooling_cases import assert_pooled, calls

pytestmark = pytest.mark.extended


def with_pytorch(x, mode, axes, output_size=None, count_include_pad=True, **windows):
    """In float64, with the pooled axes moved to the end."""
    import torch

    last = range(-len(axes), 0)
    moved = np.moveaxis(x, axes, last)
    exact = mode != "mean" and x.dtype.kind != "f"
    if exact:
        # Ranks stand in for the values, since PyTorch pools no uint64, and no integers adaptively.
        values, ranks = np.unique(moved, return_inverse=True)
        moved = ranks.reshape(moved.shape)
    sign = -1 if mode == "min" else 1
    planes = sign * torch.from_numpy(moved.astype(float).reshape(1, -1, *moved.shape[last[0] :]))
    name = f"{'avg' if mode == 'mean' else 'max'}_pool{len(axes)}d"
    if output_size:
        out = getattr(torch.nn.functional, f"adaptive_{name}")(planes, output_size)
    else:
        counting = {"count_include_pad": count_include_pad} if mode == "mean" else {}
        out = getattr(torch.nn.functional, name)(planes, **windows, **counting)
    out = (sign * out).numpy().reshape(*moved.shape[: last[0]], *out.shape[2:])
    return np.moveaxis(values[out.astype(int)] if exact else out, last, axes)


@settings(max_examples=1500)
@given(calls())
def test_equals_pytorch(call):
    x, parameters = call
    try:
        expected = with_pytorch(x, **parameters)
    except RuntimeError as refusal:
        # Its avg_pool3d alone refuses a window that only fits with padding or ceil_mode.
        if "smaller than kernel size" not in str(refusal):
            with pytest.raises(ValueError, match="does not fit"):
                pool(x, **parameters)
    else:
        assert_pooled(pool(x, **parameters), expected, x, parameters["mode"])
