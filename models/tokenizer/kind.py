"""Tokenizers, as a kind of model in the repository."""

from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository.kind import Kind, Loaded, Source
from tensorserve.models.tokenizer.model import TOKENIZE, TokenizerModel
from tensorserve.models.tokenizer.tokenizer import FILE


def _recognises(source: Source) -> bool:
    """Beside a network, even one that cannot be served, a tokenizer is only its companion."""
    networks = (file.stem == "model" or file.suffix == ".onnx" for file in source.version.iterdir())
    return (source.version / FILE).exists() and not any(networks)


def _load(source: Source, runtime: Runtime) -> Loaded:
    return Loaded({TOKENIZE.name: TokenizerModel(source.version).operation})


TOKENIZER = Kind("tokenizer", _load, _recognises)
