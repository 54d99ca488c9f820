"""What the runtime needs to know. The application's settings extend this."""

from typing import Literal

from pydantic import BaseModel, ByteSize, Field

from tensorserve.kernels.runtime.quota import cpu_quota, memory_quota

MIB = 2**20


def memory_share(fraction: float) -> ByteSize:
    return ByteSize(int(memory_quota() * fraction))


class RuntimeConfig(BaseModel):
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="Where arithmetic runs. `cuda` refuses to start without working CUDA."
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
    max_decode_steps: int = Field(4096, ge=1, description="Largest `max_step_num` for a model.")
