"""Turning tokens into text as they come, in pieces that are never taken back."""

import re
from collections.abc import Iterable, Sequence

from tokenizers import CompiledTokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_SPACED = " .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"
"""Transformers' `clean_up_tokenization_spaces` takes the spaces out of these, in this order."""
_MAY_BE_SPACED = re.compile(r" [ 'nrv]*\Z")


class Transcript:
    """A whole text is made of the same pieces as a stream, so the two cannot differ."""

    def __init__(
        self, tokenizer: CompiledTokenizer | None, cleans_spaces: bool, stops: Sequence[str]
    ) -> None:
        self._tokenizer, self._cleans_spaces, self._stops = tokenizer, cleans_spaces, stops
        self._tokens: list[int] = []
        """Those that are not yet text, after some that are: a token's text depends on those."""
        self._written = 0
        self._uncleaned = self._held = ""
        self.stopped = False

    def add(self, tokens: Iterable[int], last: bool) -> str:
        """The text that is now certain. It ends before a stop string."""
        self._tokens += tokens
        text = self._held + self._cleaned(self._decoded(last), last)
        # What may yet be cleaned can already complete a stop string.
        whole = text + self._clean(self._uncleaned)
        if found := [place for stop in self._stops if (place := whole.find(stop)) >= 0]:
            self.stopped = True
            return whole[: min(found)]
        certain = len(text) if last else self._before_any_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def would_stop(self, tokens: Iterable[int]) -> bool:
        if not self._stops:
            return False
        text = self._clean(self._decode(list(tokens)))
        return any(stop in text for stop in self._stops)

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=True) if self._tokenizer else ""

    def _decoded(self, last: bool) -> str:
        if not self._tokenizer:
            return ""
        known, text = self._decode(self._tokens[: self._written]), self._decode(self._tokens)
        if len(text) <= len(known) or (text.endswith(_UNFINISHED) and not last):
            return ""
        del self._tokens[: self._written]
        self._written = len(self._tokens)
        return text[len(known) :]

    def _cleaned(self, text: str, last: bool) -> str:
        text = self._uncleaned + text
        open_end = self._cleans_spaces and not last and _MAY_BE_SPACED.search(text)
        certain = open_end.start() if open_end else len(text)
        self._uncleaned = text[certain:]
        return self._clean(text[:certain])

    def _clean(self, text: str) -> str:
        for spaced in _SPACED if self._cleans_spaces else ():
            text = text.replace(spaced, spaced.strip())
        return text

    def _before_any_stop(self, text: str) -> int:
        """Where the earliest stop string could have begun."""
        first = max(0, len(text) - max(map(len, self._stops), default=0))
        for start in range(first, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
