"""What the runtime needs to know. The application's settings extend this."""

from typing import Literal

from pydantic import BaseModel, ByteSize, Field

from tensorserve.kernels.runtime.quota import cpu_quota, memory_quota

MIB = 2**20


def memory_share(fraction: float) -> ByteSize:
    return ByteSize(int(memory_quota() * fraction))


class RuntimeConfig(BaseModel):
    device: Literal["auto", "cpu", "cuda", "webgpu"] = Field(
        "auto",
        description="Where arithmetic runs. `auto` takes CUDA if it works, else the CPU. "
        "`cuda` and `webgpu` refuse to start unless they work.",
    )
    gpu_index: int | None = Field(
        None, ge=0, description="Which GPU to use. Default: the first; workers spread over all."
    )
    gpu_memory_bytes: ByteSize | None = Field(
        None,
        ge=MIB,
        description="Most memory to use on one GPU. Default: 90% of it on CUDA; half of the "
        "memory limit on WebGPU, which does not tell.",
    )
    gpu_share: float = Field(
        1, gt=0, le=1, description="This process's part of that memory. Workers divide it."
    )
    threads: int = Field(
        default_factory=cpu_quota,
        ge=1,
        description="Compute threads. Default: the CPU quota, divided among the workers.",
    )
    cuda_tf32: bool = Field(False, description="Let CUDA round float32 products to TF32.")
    session_cache_count: int = Field(512, ge=1, description="Most cached ONNX Runtime sessions.")
    session_cache_bytes: ByteSize = Field(
        ByteSize(128 * MIB), ge=MIB, description="Most memory held by cached sessions."
    )
    max_result_bytes: ByteSize = Field(
        default_factory=lambda: memory_share(0.25),
        gt=0,
        description="Largest result. Default: a quarter of the memory limit.",
    )
    max_intermediate_bytes: ByteSize = Field(
        default_factory=lambda: memory_share(0.4),
        gt=0,
        description="Most working memory for one call. Default: 40% of the memory limit.",
    )
    max_decode_steps: int = Field(
        4096, ge=1, description="Largest `max_step_num` or `max_new_tokens`."
    )
