"""Nested dicts and sequences of tensors."""

from collections.abc import Callable, Mapping
from typing import Any

from tensorserve.kernels.errors import InvalidValueError


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of like structures, keeping the containers' types."""
    if first is None:
        return None
    if isinstance(first, Mapping):
        if any(not isinstance(other, Mapping) or other.keys() != first.keys() for other in others):
            raise InvalidValueError("a decoder's dicts must have the same keys at every step")
        mapped = first.copy() if isinstance(first, dict) else {}
        for key, value in first.items():
            mapped[key] = map_leaves(function, value, *(other[key] for other in others))
        return mapped
    if isinstance(first, list | tuple):
        if any(not isinstance(other, list | tuple) or len(other) != len(first) for other in others):
            raise InvalidValueError("a decoder's sequences must have the same length at every step")
        items = [map_leaves(function, *group) for group in zip(first, *others, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    return function(first, *others)
