"""The command line. Each command imports what only it needs, since imports are most of a start."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tensorserve import __version__
from tensorserve.kernels.errors import InvalidValueError, TensorserveError
from tensorserve.loadtest.command import load_test
from tensorserve.settings import PREFIX, Settings

app = typer.Typer(
    help="An inference server for tensors. Every setting is also a TENSORSERVE_<NAME> variable.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    webgpu = "webgpu"


class Precision(StrEnum):
    float32 = "float32"
    int8 = "int8"


class MelScale(StrEnum):
    ln = "ln"
    log10 = "log10"
    db = "db"
    linear = "linear"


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


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tensorserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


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
    from tensorserve.models.repository.catalog import BUILT_IN
    from tensorserve.models.waveflow import importer

    with _plain_errors():
        if model.name in BUILT_IN:
            raise InvalidValueError(f"{model.name} is the name of a built-in operation")
        typer.echo(f"Imported to {importer.import_waveflow(source, model)}")


@app.command()
def vocode(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="An audio file, or a mel as .npy or .npz.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT.wav")],
    model: Annotated[
        Path | None, typer.Option(help="REPOSITORY/NAME. Default: the bundled voice.")
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="Scales the noise.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the noise repeatable.")] = None,
    mel_scale: Annotated[MelScale, typer.Option(help="How a mel holds magnitudes.")] = MelScale.ln,
    precision: Annotated[
        Precision, typer.Option(help="int8 gives up a little quality for speed on a CPU.")
    ] = Precision.float32,
) -> None:
    """Synthesize a WAV from a mel, or from the mel of an audio file."""
    from tensorserve.cli.vocoding import vocode_file

    with _plain_errors():
        choices = {"mel_scale": mel_scale.value, "precision": precision.value}
        vocode_file(source, target, model, sigma=sigma, seed=seed, **choices)


app.command()(_plain_errors()(load_test))
