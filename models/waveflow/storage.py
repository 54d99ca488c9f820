"""A WaveFlow model in the repository: `model.json` and `weights.safetensors`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.errors import ModelError, excerpt
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository import layout
from tensorserve.models.waveflow.config import WaveFlowConfig
from tensorserve.models.waveflow.flows import Flows
from tensorserve.models.waveflow.streaming import measure_overlap

WEIGHTS = "weights.safetensors"


def check_weights(weights: Mapping[str, Array], shapes: Mapping[str, Shape]) -> None:
    """PaddleSpeech loads a checkpoint that does not fit without a word, and then emits noise."""
    for fault, names in (
        ("missing", shapes.keys() - weights.keys()),
        ("extra", weights.keys() - shapes.keys()),
    ):
        if names:
            raise ModelError(
                f"the weights do not fit the config: {len(names)} {fault}, "
                f"such as {excerpt(min(names))}"
            )
    for name, shape in shapes.items():
        array = weights[name]
        if array.shape != shape:
            raise ModelError(
                f"{name} has the shape {array.shape}, but the config calls for {shape}"
            )
        if array.dtype.kind != "f" or not np.isfinite(array).all():
            raise ModelError(f"{name} must hold finite floats")


def read_config(version: Path) -> WaveFlowConfig:
    return layout.validate(WaveFlowConfig, layout.read_manifest(version), layout.MANIFEST)


def read(version: Path) -> tuple[WaveFlowConfig, dict[str, Array]]:
    config = read_config(version)
    try:
        # `load_file` maps the file, and ends the process if that is cut short meanwhile.
        weights = safetensors.numpy.load((version / WEIGHTS).read_bytes())
    except (OSError, SafetensorError, KeyError) as error:
        raise ModelError(f"cannot read {WEIGHTS}: {error}") from None
    check_weights(weights, config.weight_shapes())
    return config, weights


def write(model: Path, config: WaveFlowConfig, weights: dict[str, Array]) -> Path:
    """Store a new version, with the overlap that streaming needs measured."""
    check_weights(weights, config.weight_shapes())
    weights = {name: np.ascontiguousarray(array, np.float32) for name, array in weights.items()}
    if config.stream_overlap_frames is None:
        overlap = measure_overlap(Flows(config, weights, get_runtime().host), config)
        config = config.model_copy(update={"stream_overlap_frames": overlap})
    manifest = f"{config.model_dump_json(indent=2)}\n".encode()
    return layout.write_version(
        model, {layout.MANIFEST: manifest, WEIGHTS: safetensors.numpy.save(weights)}
    )
