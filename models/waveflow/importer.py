"""Turning a PaddleSpeech checkpoint into a stored model."""

import http.client
import io
import re
import shutil
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import yaml
from rich.progress import wrap_file

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.errors import ModelError
from tensorserve.models.repository import layout
from tensorserve.models.waveflow import storage
from tensorserve.models.waveflow.config import AudioConfig, WaveFlowConfig
from tensorserve.models.waveflow.pdparams import read_pdparams

MAX_CHECKPOINT_BYTES = 2**31
_DOWNLOAD_TIMEOUT_SECONDS = 60
_TRAINING_SETTINGS = {"batch_size", "valid_size", "clip_frames"}
_OLD_FORMAT = (
    "this is a Parakeet 0.1 checkpoint (the *_ckpt_1.0 downloads), which is not supported; "
    "use waveflow_ljspeech_ckpt_0.3"
)

Entry = Path | zipfile.Path


def import_waveflow(source: str, model: Path) -> Path:
    """Read a folder, zip or URL and add it to the model's folder as a new version."""
    return storage.write(model, *read_checkpoint(source))


def read_checkpoint(source: str) -> tuple[WaveFlowConfig, dict[str, Array]]:
    try:
        with _open_source(source) as root:
            files = list(_walk(root))
            checkpoint = _latest_checkpoint(files)
            config = _parse_config(_read(_config_for(checkpoint, files)))
            arrays = read_pdparams(io.BytesIO(_read(checkpoint)))
    except (
        OSError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
        http.client.HTTPException,
    ) as error:
        raise ModelError(f"cannot read {source}: {error}") from None
    if any(name.startswith(("flow_", "conditioner.")) for name in arrays):
        raise ModelError(_OLD_FORMAT)
    return config, _fold_weight_norm(arrays, config)


@contextmanager
def _open_source(source: str) -> Iterator[Entry]:
    """A zip is read in place, so no entry's name ever becomes a path."""
    if Path(source).is_dir():
        yield Path(source)
        return
    if source.endswith(".pdparams"):
        raise ModelError("give the folder or zip that holds both the .pdparams and config.yaml")
    with ExitStack() as stack:
        file: IO[bytes]
        if re.match("https?://", source):
            file = stack.enter_context(tempfile.TemporaryFile())
            with (
                urllib.request.urlopen(source, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response,
                wrap_file(response, response.length or 0, description="Downloading") as body,
            ):
                shutil.copyfileobj(body, file)
        else:
            file = stack.enter_context(Path(source).open("rb"))
        yield zipfile.Path(stack.enter_context(zipfile.ZipFile(file)))


def _walk(folder: Entry) -> Iterator[Entry]:
    for entry in folder.iterdir():
        # macOS adds a hidden twin of each file to the zips that it makes.
        if not entry.name.startswith((".", "__MACOSX")):
            yield from _walk(entry) if entry.is_dir() else [entry]


def _read(entry: Entry) -> bytes:
    with entry.open("rb") as file:
        content: bytes = file.read(MAX_CHECKPOINT_BYTES + 1)
    if len(content) > MAX_CHECKPOINT_BYTES:
        raise ModelError(f"{entry.name} is larger than {MAX_CHECKPOINT_BYTES:,} bytes")
    return content


def _latest_checkpoint(files: list[Entry]) -> Entry:
    found = [file for file in files if file.name.endswith(".pdparams")]
    if not found:
        raise ModelError("the source holds no .pdparams file")
    if len(found) == 1:
        return found[0]
    steps = [re.fullmatch(r"step-(\d+)\.pdparams", file.name) for file in found]
    if not all(steps) or len({file.name for file in found}) < len(found):
        raise ModelError(f"the source holds {len(found)} .pdparams files; keep the one to import")
    return max(found, key=lambda file: int(re.sub(r"\D", "", file.name)))


def _config_for(checkpoint: Entry, files: list[Entry]) -> Entry:
    found = [file for file in files if file.name.endswith((".yaml", ".yml"))]
    found = [file for file in found if file.name == "config.yaml"] or found
    if len(found) != 1:
        raise ModelError(
            f"{checkpoint.name} needs exactly one config.yaml with it, and {len(found)} were "
            "found; the weights alone do not give n_group or the audio settings"
        )
    return found[0]


def _parse_config(text: bytes) -> WaveFlowConfig:
    try:
        document = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise ModelError(f"config.yaml is not valid YAML: {error}") from None
    if isinstance(document, dict) and {"n_channels", "kernel_h", "mel_bands"} & document.keys():
        raise ModelError(_OLD_FORMAT)
    if not isinstance(document, dict) or not {"data", "model"} & document.keys():
        raise ModelError("config.yaml must have a `model` or a `data` section")
    sections: dict[str, Any] = {name: document.get(name) or {} for name in ("data", "model")}
    if isinstance(sections["data"], dict):
        data = {
            key: value for key, value in sections["data"].items() if key not in _TRAINING_SETTINGS
        }
        # Parakeet 0.2 wrote f_max, and not all of its versions made their mels with it.
        if "f_max" in data and data.pop("f_max") != AudioConfig().fmax:
            raise ModelError("config.yaml: rename f_max to fmax, with the value used in training")
        sections["data"] = data
    return layout.validate(WaveFlowConfig, sections, "config.yaml")


def _fold_weight_norm(arrays: dict[str, Array], config: WaveFlowConfig) -> dict[str, Array]:
    rows = config.model.n_group
    for name in [name for name in arrays if name.startswith("decoder.generated_tensor_")]:
        if (size := arrays.pop(name).size) != rows:
            raise ModelError(
                f"the checkpoint was trained with n_group {size}; the config says {rows}"
            )
    stored: dict[str, Shape] = {}
    for name, shape in config.weight_shapes().items():
        normalized = f"{name}_v" in arrays or f"{name}_g" in arrays
        stored |= {f"{name}_v": shape, f"{name}_g": shape[:1]} if normalized else {name: shape}
        if normalized:
            # The pair defines the weight, even where their product was saved too.
            arrays.pop(name, None)
    storage.check_weights(arrays, stored)
    for name in [name.removesuffix("_v") for name in arrays if name.endswith("_v")]:
        direction, gain = arrays.pop(f"{name}_v").astype(np.float64), arrays.pop(f"{name}_g")
        norm = np.sqrt(np.square(direction).sum(axis=(1, 2, 3)))
        arrays[name] = direction * (gain / np.maximum(norm, 1e-12))[:, None, None, None]
    return {name: array.astype(np.float32) for name, array in arrays.items()}
