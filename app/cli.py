"""The command line."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from pydantic import ValidationError
from rich.console import Console
from rich.progress import Progress

from tensorserve.codecs.npy import read_npy
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, TensorserveError
from tensorserve.models.audio import read_audio, wav_bytes
from tensorserve.models.repository.catalog import BUILT_IN
from tensorserve.models.waveflow import WaveFlow, importer
from tensorserve.models.waveflow.flows import progress_listener
from tensorserve.settings import PREFIX, Settings

app = typer.Typer(
    help="An inference server for tensors. Every setting is also a TENSORSERVE_<NAME> variable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

_WHOLE_SECONDS = 30
"""Longer audio is vocoded in chunks, whose memory does not grow with the length."""


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    webgpu = "webgpu"


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except ValidationError as failure:
        error = failure.errors()[0]
        typer.echo(f"Error: {PREFIX}{str(error['loc'][0]).upper()}: {error['msg']}", err=True)
        raise typer.Exit(2) from None
    except (TensorserveError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


@app.command()
def serve(
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    grpc_port: Annotated[int | None, typer.Option(help="Serve gRPC too.")] = None,
    model_repository: Annotated[Path | None, typer.Option(help="A folder of models.")] = None,
    device: Annotated[Device | None, typer.Option(help="Default: auto.")] = None,
    workers: Annotated[int | None, typer.Option(help="Server processes. Default: 1.")] = None,
) -> None:
    """Start the server."""
    # The web framework takes a while to import, and the other commands do without it.
    from tensorserve import server

    options = {
        "host": host,
        "port": port,
        "grpc_port": grpc_port,
        "model_repository": model_repository,
        "device": device,
        "workers": workers,
    }
    os.environ.update(
        {PREFIX + name.upper(): str(value) for name, value in options.items() if value is not None}
    )
    with _plain_errors():
        server.serve(Settings())


@app.command()
def import_waveflow(
    source: Annotated[
        str, typer.Argument(help="A folder, zip or URL with config.yaml and a .pdparams.")
    ],
    model: Annotated[Path, typer.Argument(metavar="REPOSITORY/NAME")],
) -> None:
    """Store a PaddleSpeech WaveFlow checkpoint as a new version of a model."""
    with _plain_errors():
        if model.name in BUILT_IN:
            raise InvalidValueError(f"{model.name} is the name of a built-in operation")
        typer.echo(f"Imported to {importer.import_waveflow(source, model)}")


@app.command()
def vocode(
    source: Annotated[Path, typer.Argument(metavar="IN", help="An audio file, or a mel as .npy.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.wav")],
    model: Annotated[
        Path | None, typer.Option(help="REPOSITORY/NAME. Default: the bundled voice.")
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="Scales the noise.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the noise repeatable.")] = None,
) -> None:
    """Synthesize a WAV from a mel, or from the mel of an audio file."""
    with _plain_errors():
        if not target.parent.is_dir():
            raise InvalidValueError(f"there is no folder {target.parent}")
        if target.exists() and target.samefile(source):
            raise InvalidValueError("the output would overwrite the input")
        vocoder = WaveFlow.load(model)
        mel = _read_mel(source, vocoder)
        target.write_bytes(wav_bytes(_synthesize(vocoder, mel, sigma, seed), vocoder.sample_rate))


def _read_mel(source: Path, vocoder: WaveFlow) -> Array:
    with source.open("rb") as file:
        if source.suffix.lower() != ".npy":
            return vocoder.mel(*read_audio(file)).mel
        mel = read_npy(memoryview(file.read()), "mel")
    if mel.ndim == 3 and len(mel) != 1:
        raise InvalidValueError(f"a WAV holds one mel, but {source.name} has a batch of {len(mel)}")
    return mel[0] if mel.ndim == 3 else mel


def _synthesize(vocoder: WaveFlow, mel: Array, sigma: float | None, seed: int | None) -> Array:
    samples = mel.size / vocoder.config.data.n_mels * vocoder.config.data.hop_length
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Synthesizing", total=1)
        if samples <= _WHOLE_SECONDS * vocoder.sample_rate:
            token = progress_listener.set(lambda share: progress.advance(task, share))
            chunks = [vocoder.synthesize(mel, sigma=sigma, seed=seed)]
            progress_listener.reset(token)
        else:
            chunks = []
            for chunk in vocoder.stream(mel, sigma=sigma, seed=seed):
                chunks.append(chunk)
                progress.advance(task, len(chunk) / samples)
        progress.update(task, completed=1)
    return np.concatenate(chunks)
