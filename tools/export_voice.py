"""Store a training run as a new version of a model.

python -m tools.export_voice RUN_DIR REPOSITORY/NAME
"""

from pathlib import Path

import torch
import typer

from tensorserve.models.waveflow import storage
from tensorserve.models.waveflow.config import WaveFlowConfig
from tools.voice_training import CHECKPOINT


def export(run: Path, model: Path) -> Path:
    state = torch.load(run / CHECKPOINT, map_location="cpu")
    weights = {name: tensor.numpy() for name, tensor in state["network"].items()}
    return storage.write(model, WaveFlowConfig.model_validate_json(state["config"]), weights)


def main(run: Path, model: Path) -> None:
    print(export(run, model))


if __name__ == "__main__":
    typer.run(main)
