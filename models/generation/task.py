"""A network, its tokenizer and its settings, as the operation `generate`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.budget import claim_memory
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, LimitError, ModelError
from tensorserve.kernels.operation import Job, Listener, Stream, Tensors
from tensorserve.kernels.parameters import seed_or_drawn
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.generation.declaration import GENERATE, GenerateParameters
from tensorserve.models.generation.memory import Footprint
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.processors import processors
from tensorserve.models.generation.sampling import Sampler
from tensorserve.models.generation.scheduler import Scheduler
from tensorserve.models.generation.search import BeamSearch, SingleSearch
from tensorserve.models.generation.sequence import Sequence
from tensorserve.models.generation.settings import read_architecture, read_json, read_settings
from tensorserve.models.generation.text import Transcript
from tensorserve.models.generation.trial import try_out
from tensorserve.models.generation.waiter import Waiter
from tensorserve.models.tokenizer import tokenizer as tokenizers

_BYTES_PER_LISTED_TOKEN = 40


class GenerateTask:
    def __init__(self, version: Path, network: Network) -> None:
        self._network, self._settings = network, read_settings(version)
        architecture = read_architecture(version)
        self._context = architecture.context
        has_tokenizer = (version / tokenizers.FILE).exists()
        self._tokenizer = tokenizers.read_tokenizer(version)[0] if has_tokenizer else None
        cleaning = read_json(version, "tokenizer_config.json").get("clean_up_tokenization_spaces")
        self._cleans_spaces = cleaning is True
        self.abilities = try_out(network, self._context)
        self._start = self._start_tokens()
        self._footprint = Footprint(network, architecture, self.abilities)
        self._scheduler = Scheduler(network, self._footprint.policy)
        self.operation = replace(GENERATE.planned_by(self._plan), planning_work=_planning_work)

    def _start_tokens(self) -> list[int]:
        """What a decoder reads when the prompt goes to an encoder, or is empty."""
        settings, paired = self._settings, self._network.has_encoder
        named = (settings.decoder_start_token_id if paired else None), settings.bos_token_id
        start = [token for token in named if token is not None][:1]
        start = [token for token in start if token < self.abilities.vocabulary]
        if paired and not start:
            raise ModelError("its configuration has no decoder_start_token_id in the vocabulary")
        return start

    def _plan(self, tensors: Tensors, parameters: GenerateParameters, runtime: Runtime) -> Job:
        settings, ids = self._settings.overridden_by(parameters), self._tokens(tensors)
        if settings.stop_strings and not self._tokenizer:
            raise InvalidValueError(f"stop strings need the model's {tokenizers.FILE}", "stop")
        prompt, source = (self._start, ids) if self._network.has_encoder else (ids, [])
        count = settings.most_new_tokens(len(prompt))
        if self._context:
            count = min(count, max(1, self._context - len(prompt)))
        if count > (limit := runtime.config.max_decode_steps):
            raise LimitError("max_new_tokens", count, "max_decode_steps", limit)
        cost = self._footprint.cost(len(prompt), len(source), count, settings.num_beams, runtime)
        seed = seed_or_drawn(parameters.seed) if settings.do_sample else parameters.seed

        def enqueue(listener: Listener) -> Sequence:
            claim_memory(cost.scratch_bytes + cost.result_bytes)
            transcript = Transcript(self._tokenizer, self._cleans_spaces, settings.stop_strings)
            sampler = Sampler(seed) if settings.do_sample and seed is not None else None
            rules = settings, count, list(processors(settings, len(prompt), count, ids)), sampler
            search = (
                BeamSearch(*rules, transcript.would_stop, runtime.host)
                if settings.num_beams > 1
                else SingleSearch(*rules)
            )
            sequence = Sequence(prompt, source, search, transcript, listener, parameters.stream)
            self._scheduler.enqueue(sequence)
            return sequence

        def start(listener: Listener) -> None:
            enqueue(listener)

        return Job(
            cost,
            lambda: Waiter(enqueue).outcome(),
            {} if seed is None else {"seed": seed},
            (lambda: Stream(Waiter(enqueue).pieces())) if parameters.stream else None,
            enqueue=start,
        )

    def _tokens(self, tensors: Tensors) -> list[int]:
        if len(tensors) != 1:
            raise InvalidValueError("give either prompt or input_ids", "prompt")
        [(field, given)] = tensors.items()
        ids = self._encode(given) if field == "prompt" else _one_sequence(given)
        if self._context and len(ids) > self._context:
            raise InvalidValueError(
                f"the prompt has {len(ids)} tokens, but the model's context is {self._context}",
                field,
            )
        if not len(ids):
            if self._network.has_encoder or not self._start:
                raise InvalidValueError("the prompt has no tokens", field)
            return self._start
        for token in ids.min(), ids.max():
            if not 0 <= token < self.abilities.vocabulary:
                raise InvalidValueError(
                    f"the token {token} is outside the model's vocabulary "
                    f"of {self.abilities.vocabulary}",
                    field,
                )
        claim_memory(len(ids) * _BYTES_PER_LISTED_TOKEN)
        tokens: list[int] = ids.tolist()
        return tokens

    def _encode(self, given: Array) -> Array:
        if given.size != 1 or not isinstance(text := given.item(), str):
            raise InvalidTypeError("prompt must be one string", "prompt")
        if not self._tokenizer:
            raise InvalidValueError(f"the model has no {tokenizers.FILE}; give input_ids", "prompt")
        claim_memory(tokenizers.utf8_size(text, "prompt") * tokenizers.MEMORY_PER_BYTE)
        [encoding] = tokenizers.encode(self._tokenizer, [text], "prompt")
        return np.array(encoding.ids, np.int64)


def _one_sequence(ids: Array) -> Array:
    if ids.size and ids.dtype.kind not in "iu":
        raise InvalidTypeError(f"input_ids must be integers, not {ids.dtype}", "input_ids")
    if ids.shape[:-1] not in ((), (1,)):
        raise InvalidValueError(
            f"input_ids must be one sequence, not of shape {list(ids.shape)}; "
            "requests that are sent side by side share their steps",
            "input_ids",
        )
    return ids.ravel()


def _planning_work(tensors: Tensors) -> float:
    given = tensors.get("prompt")
    text = given.item() if given is not None and given.size == 1 else ""
    letters = len(text) if isinstance(text, str) else 0
    return (letters + sum(each.size for each in tensors.values())) * tokenizers.WORK_PER_BYTE
