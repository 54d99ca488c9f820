"""Loading a model folder of any kind."""

from pathlib import Path

import numpy as np

from tensorserve.kernels.errors import ModelError, excerpt
from tensorserve.kernels.inference_mode import inference_mode
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.decoding.step_model import StepModel
from tensorserve.models.onnx.model import OnnxModel
from tensorserve.models.repository import layout, triton_config
from tensorserve.models.repository.served import ServedModel, Versions
from tensorserve.models.waveflow import WaveFlow, storage

_FOREIGN_FILES = {
    "model.plan": "TensorRT",
    "model.py": "Python",
    "model.pt": "PyTorch",
    "model.savedmodel": "TensorFlow",
    "model.graphdef": "TensorFlow",
    "model.xml": "OpenVINO",
}
_WARM_UP_FRAMES = 4


class ForeignModelError(ModelError):
    """The folder is meant for a back end that tensorserve does not have."""

    def __init__(self, back_end: str) -> None:
        super().__init__(f"it needs {excerpt(back_end)}, and tensorserve runs only ONNX models")


@inference_mode()
def load_versions(name: str, folder: Path, runtime: Runtime) -> Versions:
    """Every version, loaded and warm, lowest first."""
    config = triton_config.read_config(folder)
    if config.foreign_back_end:
        raise ForeignModelError(config.foreign_back_end)
    versions = layout.version_folders(folder)
    if not versions:
        raise ModelError(f"it has no numbered version folder; the layout is NAME/1/{layout.GRAPH}")
    return Versions(
        {str(number): _load(name, path, config, runtime) for number, path in versions.items()}
    )


def _load(
    name: str, version: Path, config: triton_config.TritonConfig, runtime: Runtime
) -> ServedModel:
    if not (version / layout.MANIFEST).exists():
        graph = version / config.graph_file
        for file, back_end in _FOREIGN_FILES.items():
            if (version / file).exists() and not graph.exists():
                raise ForeignModelError(back_end)
        # Triton keeps a model with external weights in a folder of the file's name.
        model = OnnxModel(
            graph / layout.GRAPH if graph.is_dir() else graph, config.max_batch_size, runtime
        )
        operations = {"infer": model.operation}
        return ServedModel(
            name, version.name, "onnxruntime_onnx", operations, config.max_batch_size
        )
    kind = layout.read_manifest(version).get("kind")
    if kind == "step_decoder":
        return ServedModel(
            name, version.name, kind, {"decode": StepModel(version, runtime).operation}
        )
    if kind == "waveflow":
        vocoder = WaveFlow(*storage.read(version), runtime)
        silence = np.full(
            (vocoder.config.data.n_mels, _WARM_UP_FRAMES * vocoder.config.model.n_group), -9
        )
        vocoder.synthesize(silence, z=np.zeros(vocoder.config.model.n_group))
        return ServedModel(name, version.name, kind, vocoder.operations)
    raise ModelError(
        f"{layout.MANIFEST} has the kind {excerpt(kind)}, not waveflow or step_decoder"
    )
