"""Reading a `tokenizer.json`, and encoding with it."""

from pathlib import Path

from tokenizers import CompiledTokenizer, Encoding, Padding, Tokenizer, Truncation

from tensorserve.kernels.errors import InvalidValueError, ModelError

FILE = "tokenizer.json"
WORK_PER_BYTE = 5e3
"""Of text that is encoded, in the units of a job's work."""
MEMORY_PER_BYTE = 32


def read_tokenizer(version: Path) -> tuple[CompiledTokenizer, Padding | None]:
    """With the padding that the file asks for."""
    try:
        tokenizer = Tokenizer.from_str((version / FILE).read_text("utf-8-sig"))
        return tokenizer.compile(), tokenizer.padding
    except OSError as error:
        raise ModelError(f"cannot read {FILE}: {error.strerror}") from None
    except ValueError as error:
        raise ModelError(f"{FILE} is not a tokenizer: {error}") from None


def utf8_size(text: str, field: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError:
        raise InvalidValueError(f"{field} holds half of a surrogate pair", field) from None


def encode(
    tokenizer: CompiledTokenizer, texts: list[str], field: str, max_length: int | None = None
) -> list[Encoding]:
    """A file remembers the lengths of its last use, and would cut text short without a word."""
    truncation = None if max_length is None else Truncation(max_length)
    try:
        return tokenizer.encode_batch(texts, padding=None, truncation=truncation)
    except ValueError as error:  # Such as an unknown word, in a vocabulary with no token for one.
        raise InvalidValueError(f"{field} cannot be tokenized: {error}", field) from None
