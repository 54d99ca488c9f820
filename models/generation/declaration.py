"""What `generate` takes and gives."""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from tensorserve.kernels.operation import Declaration, TensorSpec
from tensorserve.kernels.parameters import Boolean, Integer, Parameters, Seed, plain

_STRING, _INT64 = np.dtype(object), np.dtype(np.int64)
_Number = Annotated[float, BeforeValidator(plain)]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Stops = Annotated[list[_Stop], Field(max_length=64), BeforeValidator(plain)]


class Choices(Parameters):
    """What both a request and the model's generation_config.json may say. None defers."""

    max_new_tokens: Integer | None = Field(None, ge=1, description="Default: 20.")
    min_new_tokens: Integer | None = Field(None, ge=0, description="No end token before these.")
    num_beams: Integer | None = Field(
        None, ge=1, le=256, description="Default: 1, which is greedy."
    )
    length_penalty: _Number | None = Field(
        None, ge=-50, le=50, description="A beam's score is divided by its length to this power."
    )
    repetition_penalty: _Number | None = Field(
        None, ge=1e-6, le=1e6, description="Above 1, tokens that have occurred are less likely."
    )
    do_sample: Boolean | None = Field(None, description="Draw each token at random.")
    temperature: _Number | None = Field(None, ge=0, le=1e6, description="For sampling. Default: 1.")
    top_k: Integer | None = Field(
        None, ge=0, description="Sample among this many tokens, or all for 0. Default: 50."
    )
    top_p: _Number | None = Field(
        None, ge=0, le=1, description="Sample among the fewest tokens that hold this probability."
    )


class GenerateParameters(Choices):
    seed: Seed | None = Field(None, description="For sampling. Default: drawn, and reported.")
    stop: _Stops | _Stop | None = Field(None, description="End before any of these strings.")
    stream: Boolean = Field(False, description="Send each token as it is made.")


EXAMPLE_TEXT_MODEL = "distilgpt2"
GENERATE = Declaration(
    "generate",
    "Generate text",
    GenerateParameters,
    (
        TensorSpec("prompt", "One string, tokenized as it stands.", _STRING, (1,), required=False),
        TensorSpec("input_ids", "One sequence, in the prompt's place.", _INT64, required=False),
    ),
    (
        TensorSpec("text", "What is new.", _STRING, (1,)),
        TensorSpec("ids", "The new tokens, with the end token.", _INT64),
        TensorSpec("finish_reason", "`stop` or `length`.", _STRING, (1,)),
    ),
    {"prompt": "Once upon a time", "max_new_tokens": 20},
    reports=("seed",),
)
