"""An export's graphs, driven by the names of their inputs and outputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tensorserve.kernels.arrays import FLOAT32, Array
from tensorserve.kernels.errors import InvalidValueError, ModelError, ModelFaultError, excerpt
from tensorserve.kernels.operation import TensorSpec
from tensorserve.kernels.runtime import Runtime, Tensor, to_host
from tensorserve.models.generation.cache import DECODER, ENCODER, Cache, Rows, Slot, gather
from tensorserve.models.generation.last_logits import FIRST_POSITION
from tensorserve.models.onnx.session import OnnxSession

PAST = "past_key_values."
_HIDDEN, _ENCODED = "encoder_hidden_states", "last_hidden_state"
_OF_EVERY_DECODER = {"input_ids", "attention_mask", "position_ids", "use_cache_branch"}
_LAST = np.array([-1], np.int64)


def _present(past: str) -> str:
    return "present." + past.removeprefix(PAST)


class Network:
    """`first` reads a sequence's first tokens, and `later` goes on from a cache. They may be one.

    It keeps nothing between calls. Logits are those of each row's last token, in float32.
    """

    def __init__(
        self, encoder: OnnxSession | None, first: OnnxSession, later: OnnxSession, runtime: Runtime
    ) -> None:
        self._encoder, self.first, self._later, self._runtime = encoder, first, later, runtime
        self.has_encoder = encoder is not None
        self._pasts = {name: spec for name, spec in later.inputs.items() if name.startswith(PAST)}
        self._check_names()
        self._slots = {name: _slot(spec) for name, spec in self._pasts.items()}
        if _HIDDEN in later.inputs:
            self._slots[_HIDDEN] = Slot(ENCODER, 1)
        self._resident = {_ENCODED, *map(_present, self._pasts)}
        self._nothing = {
            name: np.zeros([1, *(max(0, size) for size in spec.shape[1:])], spec.dtype)
            for name, spec in self._pasts.items()
        }

    def begin(self, tokens: Sequence[int], source: Sequence[int] = ()) -> tuple[Array, Cache]:
        """Read one sequence's first `tokens`, after an encoder has read its `source`."""
        tensors: dict[str, Tensor] = dict(self._nothing)
        if self._encoder:
            ids = np.array([source])
            given = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            tensors[_HIDDEN] = self._run(self._encoder, given, {})[_ENCODED]
        return self.advance(Cache(tensors, np.array([[0, len(source)]])), np.array([tokens]))

    def advance(
        self, cache: Cache, tokens: Array, positions: Array | None = None
    ) -> tuple[Array, Cache]:
        """Read (rows, count) further tokens. The given cache stays as it is."""
        (rows, count), begun = tokens.shape, bool(cache.lengths[0, DECODER])
        if positions is None:
            positions = cache.lengths[:, DECODER, None] + np.arange(count)
        given = {
            "input_ids": tokens,
            "attention_mask": cache.mask(DECODER, count),
            "position_ids": positions,
            "use_cache_branch": np.array([begun]),
        }
        if self._encoder:
            given["encoder_attention_mask"] = cache.mask(ENCODER)
        outputs = self._run(self._later if begun else self.first, given, cache.tensors)
        tensors = {
            name: cache.tensors[name]
            if name == _HIDDEN or (begun and side == ENCODER)
            else outputs[_present(name)]
            for name, (side, _) in self._slots.items()
        }
        logits = to_host(outputs["logits"])
        if logits.ndim != 3 or len(logits) != rows or not logits.size:
            raise ModelFaultError(
                f"the logits must be (batch, length, vocabulary), not {list(logits.shape)}"
            )
        lengths = cache.lengths + np.array([count, 0])
        return logits[:, -1].astype(FLOAT32, copy=False), Cache(tensors, lengths)

    def gather(self, wanted: Sequence[Rows]) -> Cache:
        return gather(wanted, self._slots, self._runtime)

    def bytes_per_token(self, cache: Cache) -> list[int]:
        """Of each side. Raises unless every tensor of this cache holds all of its tokens."""
        sizes, widths = [0, 0], cache.lengths.max(axis=0).tolist()
        for name, (side, axis) in self._slots.items():
            shape = cache.tensors[name].shape
            if shape[:1] + shape[axis : axis + 1] != (len(cache.lengths), widths[side]):
                raise ModelError(
                    f"after {widths[side]} tokens in a batch of {len(cache.lengths)}, "
                    f"{excerpt(name)} would have the shape {list(shape)}"
                )
            sizes[side] += cache.tensors[name].nbytes // (shape[0] * shape[axis])
        return sizes

    @property
    def heads(self) -> int:
        """Of the cache, which with grouped attention has fewer than the queries."""
        shape = next(iter(self._pasts.values())).shape
        return max(1, shape[1]) if len(shape) > 3 else 1

    @property
    def head_size(self) -> int:
        return abs(math.prod(next(iter(self._pasts.values())).shape)) // self.heads

    def _run(
        self, session: OnnxSession, given: Mapping[str, Array], held: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        feeds = {
            name: held[name] if name in held else given[name].astype(spec.dtype, copy=False)
            for name, spec in session.inputs.items()
        }
        if FIRST_POSITION in session.added_inputs:
            feeds[FIRST_POSITION] = _LAST
        try:
            return session.run_resident(feeds, self._resident)
        except InvalidValueError as error:
            # Tokens and lengths were checked against all that the export declares.
            length = given["attention_mask"].shape[1]
            raise ModelFaultError(f"at a length of {length} tokens, {error}") from None

    def _check_names(self) -> None:
        if not self._pasts:
            raise ModelError(
                f"its decoder has no {PAST}* inputs; export it with a task that ends in -with-past"
            )
        of_decoder = _OF_EVERY_DECODER | self._pasts.keys()
        if self._encoder:
            of_decoder |= {_HIDDEN, "encoder_attention_mask"}
            _check(self._encoder, {"input_ids", "attention_mask"}, [_ENCODED])
        growing = [name for name in self._pasts if ".encoder." not in name]
        _check(self.first, of_decoder, ["logits", *map(_present, self._pasts)])
        _check(self._later, of_decoder, ["logits", *map(_present, growing)])
        if not self._encoder and (foreign := self._pasts.keys() - growing):
            raise ModelError(f"the input {excerpt(min(foreign))} needs an encoder_model.onnx")


def _check(session: OnnxSession, understood: set[str], outputs: list[str]) -> None:
    if unknown := [name for name in session.inputs if name not in understood]:
        raise ModelError(f"the input {excerpt(unknown[0])} is not understood")
    if "input_ids" not in session.inputs:
        raise ModelError("a graph has no input_ids")
    if missing := [name for name in outputs if name not in session.outputs]:
        raise ModelError(f"a graph lacks the output {excerpt(missing[0])}")


def _slot(spec: TensorSpec) -> Slot:
    variable = [axis for axis, size in enumerate(spec.shape) if size < 0]
    if len(variable) != 2 or variable[0]:
        raise ModelError(
            f"the input {excerpt(spec.name)} of shape {list(spec.shape)} is not understood: "
            "its batch and its length must be variable, and nothing else"
        )
    return Slot(ENCODER if ".encoder." in spec.name else DECODER, variable[1])
