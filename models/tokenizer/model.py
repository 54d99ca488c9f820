"""A tokenizer as an operation."""

from pathlib import Path

import numpy as np
from pydantic import Field
from tokenizers import Encoding, Padding

from tensorserve.kernels.budget import claim_memory
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, LimitError
from tensorserve.kernels.operation import Cost, Declaration, Job, Results, Tensors, TensorSpec
from tensorserve.kernels.parameters import Integer, Parameters
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.tokenizer.tokenizer import (
    MEMORY_PER_BYTE,
    WORK_PER_BYTE,
    encode,
    read_tokenizer,
    utf8_size,
)

_INT64 = np.dtype(np.int64)
_BYTES_PER_TOKEN = 3 * _INT64.itemsize
_BYTES_PER_TEXT = 64
"""What an empty text costs, as a length."""
_TEXTS_AT_ONCE = 256
"""Between checks for a cancellation."""
_PAD_TOKENS = "[PAD]", "<pad>", "<|pad|>"


class TokenizeParameters(Parameters):
    max_length: Integer | None = Field(
        None, ge=1, lt=2**31, description="Cut each text to this many tokens, special ones too."
    )


TOKENIZE = Declaration(
    "infer",
    "Turn texts into tokens",
    TokenizeParameters,
    (TensorSpec("text", "N strings.", np.dtype(object)),),
    (
        TensorSpec("input_ids", "(N, longest), padded.", _INT64, (-1, -1)),
        TensorSpec("attention_mask", "(N, longest), 0 at padding.", _INT64, (-1, -1)),
        TensorSpec("token_type_ids", "(N, longest).", _INT64, (-1, -1)),
    ),
)


class TokenizerModel:
    def __init__(self, version: Path) -> None:
        self._tokenizer, padding = read_tokenizer(version)
        usual = next(filter(None, map(self._tokenizer.token_to_id, _PAD_TOKENS)), 0)
        self._padding = padding or Padding(pad_id=usual)
        self._special_tokens = len(encode(self._tokenizer, [""], "text")[0])
        self.operation = TOKENIZE.planned_by(self._plan)

    def _plan(self, tensors: Tensors, parameters: TokenizeParameters, runtime: Runtime) -> Job:
        given, most = tensors["text"], parameters.max_length
        if given.shape[1:] not in ((), (1,)):
            raise InvalidValueError(f"text must be N strings, not {list(given.shape)}", "text")
        texts = given.ravel().tolist()
        if not all(isinstance(text, str) for text in texts):
            raise InvalidTypeError(f"text must hold strings, not {given.dtype}", "text")
        if most is not None and most <= self._special_tokens:
            raise InvalidValueError(
                f"max_length must leave room beside the {self._special_tokens} special tokens",
                "max_length",
            )
        size = sum([utf8_size(text, "text") + _BYTES_PER_TEXT for text in texts])
        # A token takes about four bytes of text. Padding is counted once the longest is known.
        cost = Cost(size * WORK_PER_BYTE, size // 4 * _BYTES_PER_TOKEN, size * MEMORY_PER_BYTE)
        return Job(cost, lambda: self._pad(self._encode(texts, most), cost, runtime))

    def _encode(self, texts: list[str], most: int | None) -> list[Encoding]:
        encodings = []
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            check_cancelled()
            some = texts[start : start + _TEXTS_AT_ONCE]
            encodings += encode(self._tokenizer, some, "text", most)
        return encodings

    def _pad(self, encodings: list[Encoding], cost: Cost, runtime: Runtime) -> Results:
        shape = len(encodings), max(map(len, encodings), default=0)
        size, limit = shape[0] * shape[1] * _BYTES_PER_TOKEN, runtime.config.max_result_bytes
        if size > limit:
            raise LimitError("the result's size in bytes", size, "max_result_bytes", limit)
        claim_memory(size + cost.scratch_bytes)
        pad = self._padding
        ids, mask, types = (np.full(shape, n, _INT64) for n in (pad.pad_id, 0, pad.pad_type_id))
        for row, each in enumerate(encodings):
            start = shape[1] - len(each) if pad.direction == "left" else 0
            place = row, slice(start, start + len(each))
            ids[place], mask[place], types[place] = each.ids, 1, each.type_ids
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}
