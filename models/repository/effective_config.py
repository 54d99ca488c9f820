"""From what `config.pbtxt` asks for to what is in effect."""

import logging
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf.message import Message
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig

from tensorserve.kernels.arrays import FLOAT32, DType
from tensorserve.kernels.operation import Declaration, TensorSpec
from tensorserve.models.repository.triton_config import FILE

logger = logging.getLogger("tensorserve")

_TYPE_NAMES: dict[str, Any] = {
    "BOOL": bool,
    **{
        f"{kind}{bits}": f"{kind}{bits}".lower()
        for kind in ("UINT", "INT")
        for bits in (8, 16, 32, 64)
    },
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": ml_dtypes.bfloat16,
    "STRING": object,
}
DTYPES: dict[int, DType] = {
    DataType.Value(f"TYPE_{name}"): np.dtype(dtype) for name, dtype in _TYPE_NAMES.items()
}
DATA_TYPES = {dtype: data_type for data_type, dtype in DTYPES.items()}

_FOR_EVERY_KIND = {
    "name",
    "platform",
    "backend",
    "version_policy",
    "instance_group",
    "dynamic_batching",
    "model_warmup",
}
_INSTANCE_FIELDS = {"name", "count"}


def overruled(name: str, claim: str, fact: str) -> None:
    logger.warning("%r: %s %s, but %s", name, FILE, claim, fact)


def settle(name: str, asked: ModelConfig, honoured: frozenset[str]) -> ModelConfig:
    """Keep the fields that every kind honours and those that this kind does, and log the rest."""
    config = ModelConfig()
    config.CopyFrom(asked)
    if config.name not in ("", name):
        overruled(name, f"has the name {config.name!r}", "a model takes its folder's name")
    skipped = list(_clear_others(config, _FOR_EVERY_KIND | honoured))
    for group in config.instance_group:
        skipped += (f"instance_group.{each}" for each in _clear_others(group, _INSTANCE_FIELDS))
        group.count = max(1, group.count)
    if skipped:
        logger.warning(
            "%r: these parts of %s have no effect: %s",
            name,
            FILE,
            ", ".join(dict.fromkeys(skipped)),
        )
    # Clients keep their own notes here, and read them back.
    config.parameters.MergeFrom(asked.parameters)
    _settle_priorities(name, config.dynamic_batching)
    return config


def _clear_others(message: Message, kept: set[str]) -> Iterator[str]:
    for field, _ in message.ListFields():
        if field.name not in kept:
            message.ClearField(field.name)
            yield field.name


def _settle_priorities(name: str, batching: Any) -> None:
    levels, default = batching.priority_levels, batching.default_priority_level
    if not min(1, levels) <= default <= levels:
        overruled(name, f"has the default_priority_level {default}", f"it has {levels} levels")
        batching.default_priority_level = levels
    for level in list(batching.priority_queue_policy):
        if not 1 <= level <= levels:
            overruled(name, f"has a queue policy for level {level}", f"it has {levels} levels")
            del batching.priority_queue_policy[level]


def complete(name: str, platform: str, task: Declaration[Any], settled: ModelConfig) -> ModelConfig:
    """Add what the model itself says: every input and output, as clients see them."""
    config = ModelConfig()
    config.CopyFrom(settled)
    config.name, config.platform, config.backend = name, platform, "onnxruntime"
    if not config.version_policy.WhichOneof("policy_choice"):
        config.version_policy.all.SetInParent()
    if preferred := config.dynamic_batching.preferred_batch_size:
        preferred[:] = sorted({size for size in preferred if 0 < size <= config.max_batch_size})
    reports = [TensorSpec(each, "", np.dtype(np.int64), (1,)) for each in task.reports]
    for side, specs in ("input", task.named_inputs.values()), ("output", [*task.outputs, *reports]):
        given = {entry.name: entry for entry in getattr(settled, side)}
        config.ClearField(side)
        for spec in specs:
            entry = getattr(config, side).add(name=spec.name)
            if spec.name in given:
                entry.CopyFrom(given[spec.name])
            # There is room for one type, and the built-in operations take several.
            dtype = FLOAT32 if spec.dtype is None or spec.any_float else spec.dtype
            entry.data_type = DATA_TYPES[dtype]
            entry.dims[:] = spec.shape[config.max_batch_size > 0 :]
            if side == "input":
                entry.optional = not spec.required
    return config
