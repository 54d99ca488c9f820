"""Text generation from Optimum's ONNX exports, with the tokens of Transformers' `generate`."""

from tensorserve.models.generation.model import Generation, TextModel

__all__ = ["Generation", "TextModel"]
