"""What a WaveFlow model's three operations take and give."""

from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from tensorserve.kernels.arrays import FLOAT32
from tensorserve.kernels.operation import Declaration, TensorSpec
from tensorserve.kernels.parameters import Boolean, Parameters, Seed, plain
from tensorserve.models.waveflow.config import Precision, WaveFlowConfig
from tensorserve.models.waveflow.mel_scales import MelScale

Sigma = Annotated[float, Field(ge=0, le=100), BeforeValidator(plain)]
SampleRate = Annotated[int, Field(ge=1000, le=768_000), BeforeValidator(plain)]


class ConditionParameters(Parameters):
    mel_scale: MelScale = Field(
        "ln", description="How the mel holds magnitudes: as ln, log10, db (20 log10) or linear."
    )


class SynthesizeParameters(ConditionParameters):
    sigma: Sigma | None = Field(None, description="Scales the drawn noise. Default: the model's.")
    seed: Seed | None = Field(None, description="Makes the drawn noise repeatable.")
    precision: Precision = Field(
        "float32", description="int8 gives up a little quality for speed on a CPU."
    )
    stream: Boolean = Field(False, description="Send a WAV while it is being made.")


class MelParameters(Parameters):
    sample_rate: SampleRate = Field(description="Of the audio, which is resampled if need be.")


def declarations(config: WaveFlowConfig) -> list[Declaration[Any]]:
    bands, rate = config.data.n_mels, config.data.sample_rate
    frames = next(n for n in range(2, 999) if config.model.default_samples(n))
    quiet = [[-6.0] * frames] * bands
    tone = np.sin(np.arange(config.model.default_samples(frames)) / 8).round(2).tolist()
    mel = TensorSpec("mel", f"({bands}, frames), or a batch of them.", FLOAT32, (bands, -1))
    audio = TensorSpec("audio", "(samples,) or (batch, samples).", FLOAT32, audio=True)
    z = TensorSpec("z", "Noise in the shape of the audio.", FLOAT32, required=False)
    return [
        Declaration(
            "synthesize",
            "Turn a mel spectrogram into audio",
            SynthesizeParameters,
            (mel, z),
            (audio,),
            {"mel": quiet, "seed": 1},
            reports=("sample_rate", "seed"),
        ),
        Declaration(
            "encode",
            "Turn audio into noise, and give its likelihood",
            ConditionParameters,
            (audio, mel),
            (
                z,
                TensorSpec("log_det", "Of the Jacobian, for each item.", FLOAT32),
                TensorSpec("log_likelihood", "In nats per sample, for each item.", FLOAT32),
            ),
            {"audio": tone, "mel": quiet},
        ),
        Declaration(
            "mel",
            "Make the mel spectrogram that this model expects",
            MelParameters,
            (audio,),
            (mel, audio),
            {"audio": tone, "sample_rate": rate},
        ),
    ]
