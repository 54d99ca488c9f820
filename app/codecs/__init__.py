"""Tensors to and from bytes."""
