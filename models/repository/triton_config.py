"""Reading Triton's `config.pbtxt` into its own schema, `ModelConfig`."""

import logging
from collections.abc import Iterator
from pathlib import Path

from google.protobuf import message_factory, text_format
from google.protobuf.descriptor import Descriptor
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.errors import ModelError, excerpt

logger = logging.getLogger("tensorserve")

FILE = "config.pbtxt"
_QUOTES = "\"'"
_BRACKETS = {"{": "}", "<": ">"}


def read_config(model: Path, name: str | None = None) -> ModelConfig:
    """What the file says. Given the model's `name`, this logs what the schema has no place for."""
    config = ModelConfig()
    if not (model / FILE).exists():
        return config
    try:
        # Triton reads bytes, so a comment may be in any encoding.
        text = (model / FILE).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise ModelError(f"cannot read {FILE}: {error.strerror}") from None
    if "\0" in text:
        raise ModelError(f"cannot read {FILE}: it is not UTF-8 text; save it as UTF-8")
    try:
        sieve = _Sieve(text)
        text_format.Merge(sieve.fields(ModelConfig.DESCRIPTOR, "", ""), config)
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {FILE}: {str(error)[:300]}") from None
    if name and sieve.rejected:
        logger.warning(
            "%r: these parts of %s are not in Triton's schema, and have no effect: %s",
            name,
            FILE,
            ", ".join(dict.fromkeys(sieve.rejected)),
        )
    return config


class _Sieve:
    """Keeps the fields that protobuf's parser accepts.

    That parser gives up at the first enum value from a newer Triton or the first stray comma, and
    skips unknown fields without saying which. Stored repositories have all three.
    """

    def __init__(self, text: str) -> None:
        self._tokens = text_format.Tokenizer(text.splitlines())
        self.rejected: list[str] = []

    def fields(self, schema: Descriptor | None, prefix: str, end: str) -> str:
        tokens, kept = self._tokens, []
        while not (tokens.TryConsume(end) if end else tokens.AtEnd()):
            self._expect_more()
            name = tokens.ConsumeIdentifier()
            tokens.TryConsume(":")
            field = schema.fields_by_name.get(name) if schema else None
            for value in self._values(field.message_type if field else None, f"{prefix}{name}."):
                if schema is None:
                    continue
                # Users quote numbers, and leave names bare.
                other = value.strip(_QUOTES) if value[0] in _QUOTES else f'"{value}"'
                options = (f"{name}: {each}" for each in (value, other))
                if accepted := next((each for each in options if _parses(each, schema)), None):
                    kept.append(accepted)
                elif name == "max_batch_size" and not prefix and not value.isdecimal():
                    raise ValueError(f"max_batch_size must be a number, not {excerpt(value)}")
                else:
                    self.rejected.append(prefix + name + (f": {excerpt(value)}" if field else ""))
            _ = tokens.TryConsume(",") or tokens.TryConsume(";")
        return "\n".join(kept)

    def _values(self, schema: Descriptor | None, prefix: str) -> Iterator[str]:
        tokens = self._tokens
        self._expect_more()
        first = tokens.token
        tokens.NextToken()
        if first == "[":
            while not tokens.TryConsume("]"):
                yield from self._values(schema, prefix)
                tokens.TryConsume(",")
        elif first in _BRACKETS:
            yield f"{{ {self.fields(schema, prefix, _BRACKETS[first])} }}"
        else:
            while first[0] in _QUOTES and tokens.token.startswith(tuple(_QUOTES)):
                first += f" {tokens.token}"
                tokens.NextToken()
            yield first

    def _expect_more(self) -> None:
        if self._tokens.AtEnd():
            raise ValueError("the file ends too soon")


def _parses(text: str, schema: Descriptor) -> bool:
    try:
        text_format.Merge(text, message_factory.GetMessageClass(schema)())
    except text_format.ParseError:
        return False
    return True
