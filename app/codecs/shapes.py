"""Checks on the shapes that requests declare."""

import math
from typing import Any

from tensorserve.kernels.arrays import MAX_RANK, Shape
from tensorserve.kernels.errors import InvalidValueError, excerpt


def declared_shape(value: Any, name: str) -> Shape:
    if not isinstance(value, list | tuple) or not all(type(n) is int and n >= 0 for n in value):
        raise InvalidValueError(
            f"the shape of {name} must be a list of integers of 0 or more, not {excerpt(value)}",
            name,
        )
    # NumPy cannot index such a shape even when one of its axes is empty.
    if len(value) > MAX_RANK or math.prod(filter(None, value)) >= 2**59:
        raise InvalidValueError(f"the shape of {name} is too large: {excerpt(value)}", name)
    return tuple(value)
