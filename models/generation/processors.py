"""Changes to a sequence's scores before a token is chosen, in Transformers' order."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorserve.kernels.arrays import Array
from tensorserve.models.generation.settings import Settings

Processor = Callable[[Array, Array], None]
"""Takes a sequence's tokens so far, and changes its scores for the next in place."""


def processors(
    settings: Settings, prompt_length: int, new_tokens: int, source: Sequence[int]
) -> Iterator[Processor]:
    """`source` is the request's prompt, which in an encoder-decoder is not the decoder's."""
    ends = settings.eos_token_id
    if settings.repetition_penalty != 1:
        yield partial(_penalize_repeats, settings.repetition_penalty)
    if size := settings.no_repeat_ngram_size:
        yield lambda tokens, scores: _ban_ngrams(size, tokens, tokens, scores)
    if settings.encoder_no_repeat_ngram_size:
        yield partial(_ban_ngrams, settings.encoder_no_repeat_ngram_size, np.array(source))
    for word in settings.bad_words_ids:
        if word[1:] or word[0] not in ends:
            yield partial(_ban_word, word)
    least = settings.min_new_tokens
    if shortest := settings.min_length if least is None else prompt_length + least:
        yield partial(_ban, ends, range(shortest))
    if settings.forced_bos_token_id:
        yield partial(_force, settings.forced_bos_token_id, 1)
    if settings.forced_eos_token_id:
        yield partial(_force, settings.forced_eos_token_id, prompt_length + new_tokens - 1)
    if settings.suppress_tokens:
        yield partial(_ban, settings.suppress_tokens, range(prompt_length + new_tokens))
    if settings.begin_suppress_tokens:
        free = prompt_length + (prompt_length == 1 and bool(settings.forced_bos_token_id))
        yield partial(_ban, settings.begin_suppress_tokens, range(free, free + 1))
    if settings.do_sample:
        # Beams need a way to go on besides every way to end.
        yield from _warpers(settings, 1 if settings.num_beams == 1 else 1 + max(1, len(ends)))
    if settings.renormalize_logits:
        yield _renormalize


def _warpers(settings: Settings, fewest: int) -> Iterator[Processor]:
    if settings.temperature != 1:
        yield partial(_scale, settings.temperature)
    if settings.top_k:
        yield partial(_keep_best, max(settings.top_k, fewest))
    if settings.top_p < 1:
        yield partial(_keep_nucleus, settings.top_p, fewest)
    if settings.min_p:
        yield partial(_keep_likely, settings.min_p, fewest)


def _within(chosen: list[int], scores: Array) -> list[int]:
    """A configuration may name tokens that the network cannot give."""
    return [token for token in chosen if token < len(scores)]


def _penalize_repeats(penalty: float, tokens: Array, scores: Array) -> None:
    seen = scores[tokens]
    scores[tokens] = np.where(seen < 0, seen * penalty, seen / penalty)


def _ban_ngrams(size: int, seen: Array, tokens: Array, scores: Array) -> None:
    if len(seen) >= size and len(tokens) >= size - 1:
        grams = sliding_window_view(seen, size)
        begun = (grams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(axis=1)
        scores[grams[begun, -1]] = -np.inf


def _ban_word(word: list[int], tokens: Array, scores: Array) -> None:
    if len(word) <= len(tokens) and tokens[len(tokens) - len(word) + 1 :].tolist() == word[:-1]:
        scores[_within(word[-1:], scores)] = -np.inf


def _ban(banned: list[int], lengths: range, tokens: Array, scores: Array) -> None:
    if len(tokens) in lengths:
        scores[_within(banned, scores)] = -np.inf


def _force(forced: list[int], length: int, tokens: Array, scores: Array) -> None:
    if len(tokens) == length:
        scores[:] = -np.inf
        scores[_within(forced, scores)] = 0


def _scale(temperature: float, tokens: Array, scores: Array) -> None:
    scores /= temperature


def _nth_best(count: int, scores: Array) -> float:
    place = max(0, len(scores) - count)
    return float(np.partition(scores, place)[place])


def _keep_best(count: int, tokens: Array, scores: Array) -> None:
    scores[scores < _nth_best(count, scores)] = -np.inf


def _keep_nucleus(mass: float, fewest: int, tokens: Array, scores: Array) -> None:
    ascending = np.sort(scores[scores > -np.inf])
    if len(ascending) > fewest:
        below = np.exp(ascending - ascending[-1]).cumsum(dtype=float)
        dropped = below[:-fewest].searchsorted((1 - mass) * below[-1], "right")
        scores[scores < ascending[dropped]] = -np.inf


def _keep_likely(share: float, fewest: int, tokens: Array, scores: Array) -> None:
    scores[scores < min(scores.max() + np.log(share), _nth_best(fewest, scores))] = -np.inf


def _renormalize(tokens: Array, scores: Array) -> None:
    if (peak := scores.max()) > -np.inf:
        scores -= peak + np.log(np.exp(scores - peak).sum())
