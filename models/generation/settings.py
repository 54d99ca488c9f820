"""An export's configuration files, with Transformers' defaults and meanings."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

from tensorserve.kernels.errors import InvalidValueError, ModelError
from tensorserve.models.generation.declaration import Choices, GenerateParameters
from tensorserve.models.repository.layout import validate

GENERATION_CONFIG = "generation_config.json"
_DEFAULT_LENGTH = 20
_LEAST_TEMPERATURE = 1e-6
_UNSUPPORTED = {
    **dict.fromkeys(("num_beam_groups", "typical_p", "guidance_scale"), 1),
    "encoder_repetition_penalty": 1,
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty", "force_words_ids")),
    **dict.fromkeys(("dola_layers", "watermarking_config", "constraints")),
}
"""What would change Transformers' tokens, with the value at which it does not."""


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


_Tokens = Annotated[list[NonNegativeInt], BeforeValidator(_listed)]


class Architecture(BaseModel):
    """The little of config.json that a graph does not tell."""

    context: PositiveInt | None = Field(
        None,
        validation_alias=AliasChoices(
            "max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length"
        ),
    )
    heads: PositiveInt = Field(
        1, validation_alias=AliasChoices("num_attention_heads", "n_head", "n_heads", "num_heads")
    )


class Settings(BaseModel):
    """All that decides a sequence's tokens. Lengths without `new` count the decoder's prompt."""

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    max_length: int = _DEFAULT_LENGTH
    min_length: int = 0
    num_beams: int = 1
    length_penalty: float = 1
    early_stopping: bool | Literal["never"] = False
    repetition_penalty: float = 1
    no_repeat_ngram_size: NonNegativeInt = 0
    encoder_no_repeat_ngram_size: NonNegativeInt = 0
    bad_words_ids: list[Annotated[_Tokens, Field(min_length=1)]] = []
    suppress_tokens: _Tokens = []
    begin_suppress_tokens: _Tokens = []
    renormalize_logits: bool = False
    do_sample: bool = False
    temperature: float = 1
    top_k: int = 50
    top_p: float = 1
    min_p: float = Field(0, ge=0, le=1)
    stop_strings: Annotated[
        list[Annotated[str, Field(min_length=1)]], BeforeValidator(_listed)
    ] = []
    bos_token_id: NonNegativeInt | None = None
    decoder_start_token_id: NonNegativeInt | None = None
    eos_token_id: _Tokens = []
    forced_bos_token_id: _Tokens = []
    forced_eos_token_id: _Tokens = []

    def overridden_by(self, asked: GenerateParameters) -> Self:
        given = asked.model_dump(include=set(Choices.model_fields), exclude_none=True)
        if asked.stop is not None:
            given["stop_strings"] = _listed(asked.stop)
        settings = self.model_copy(update=given)
        if settings.do_sample and settings.temperature < _LEAST_TEMPERATURE:
            raise InvalidValueError(
                f"temperature must be at least {_LEAST_TEMPERATURE:g}; "
                "for the likeliest token, set do_sample to false",
                "temperature",
            )
        return settings

    def most_new_tokens(self, prompt_length: int) -> int:
        if self.max_new_tokens is not None or self.max_length == _DEFAULT_LENGTH:
            return self.max_new_tokens or _DEFAULT_LENGTH
        if prompt_length >= self.max_length:
            raise InvalidValueError(
                f"the prompt has {prompt_length} tokens, and the model's max_length is "
                f"{self.max_length}; set max_new_tokens",
                "max_new_tokens",
            )
        return self.max_length - prompt_length


def read_json(version: Path, name: str) -> dict[str, Any]:
    """Empty if there is no such file. What is null is left out."""
    try:
        content = json.loads((version / name).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{name} must hold a JSON object")
    return {key: value for key, value in content.items() if value is not None}


def read_architecture(version: Path) -> Architecture:
    return validate(Architecture, read_json(version, "config.json"), "config.json")


def read_settings(version: Path) -> Settings:
    file = GENERATION_CONFIG if (version / GENERATION_CONFIG).exists() else "config.json"
    content = read_json(version, file)
    for name, neutral in _UNSUPPORTED.items():
        if content.get(name, neutral) != neutral:
            raise ModelError(f"{file} sets {name}, which is not supported; remove it")
    validate(Choices, {name: content.get(name) for name in Choices.model_fields}, file)
    return validate(Settings, content, file)
