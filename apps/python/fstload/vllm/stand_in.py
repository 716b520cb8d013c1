"""A vLLM platform that has no kernels. Only `offline.use_stand_in_platform` makes vLLM choose it."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform

# Some layers look their kernel up when they are built.
_KERNELS = (
    "fp8_scaled_mm_cpu", "gelu_and_mul", "gelu_fast", "gelu_new", "gelu_quick", "gelu_tanh_and_mul",
    "silu_and_mul",
)  # fmt: skip


class StandIn(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.parallel_config.worker_cls = "vllm.v1.worker.worker_base.WorkerBase"

    @classmethod
    def import_kernels(cls) -> None:
        for name in _KERNELS:
            if not hasattr(torch.ops._C, name):
                torch.library.define(f"_C::{name}", "(Tensor(a!) out, Tensor input) -> ()")

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
