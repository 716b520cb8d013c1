"""Builds any one rank of a vLLM model in this process, with no GPU, no kernels and no other ranks.

Such a model can load weights, and cannot run. This reaches further into vLLM than the loader does, which is
why the loader uses none of it. `use_stand_in_platform` must come before any other use of vLLM.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from fstload._errors import UnavailableError

_STAND_IN = "fstload.vllm.stand_in.StandIn"


@dataclass(frozen=True)
class Place:
    """One rank among all."""

    tp: int = 1
    rank: int = 0
    pp: int = 1
    stage: int = 0
    ep: bool = False


def stand_in_name() -> str:
    """The entry point by which vLLM finds the stand-in."""
    return _STAND_IN


@cache
def use_stand_in_platform() -> None:
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    # vLLM builds quantised layers only for a processor that could run them, and this one will run nothing.
    processor: Any = torch.cpu
    processor._is_amx_tile_supported = lambda: True
    # Some releases choose their platform while they are imported, and only an entry point overrules a GPU.
    # An installed one would be offered to every server, so this one lasts for that moment only.
    with tempfile.TemporaryDirectory() as folder:
        (package := Path(folder, "fst_stand_in-0.dist-info")).mkdir()
        (package / "METADATA").write_text("Name: fst-stand-in\nVersion: 0\n")
        (package / "entry_points.txt").write_text(
            f"[vllm.platform_plugins]\nfst_stand_in = {__name__}:{stand_in_name.__name__}\n"
        )
        sys.path.append(folder)
        try:
            platform = type(import_module("vllm.platforms").current_platform)
        finally:
            sys.path.remove(folder)
    if f"{platform.__module__}.{platform.__name__}" != _STAND_IN:
        raise UnavailableError(
            f"vLLM chose the platform {platform.__name__}, and not fst's, which needs no GPU. Unset "
            "VLLM_PLUGINS and VLLM_TARGET_DEVICE, and import nothing of vLLM beforehand."
        )
    # vLLM inspects a model's class in a new process, which takes long and would know nothing of the stand-in.
    registry: Any = import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()


def configure(model: str, place: Place, **engine_arguments: Any) -> Any:
    """The VllmConfig that `vllm serve` would have."""
    from vllm.engine.arg_utils import EngineArgs

    return EngineArgs(
        model=model,
        tensor_parallel_size=place.tp,
        pipeline_parallel_size=place.pp,
        enable_expert_parallel=place.ep,
        distributed_executor_backend="mp",
        enforce_eager=True,
        skip_tokenizer_init=True,
        **engine_arguments,
    ).create_engine_config()


@contextmanager
def acting_as(place: Place, config: Any) -> Iterator[None]:
    """Loading needs no collective, so groups of one process will do if they give the right numbers."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import get_ep_group, get_pp_group, get_tp_group
    from vllm.utils.torch_utils import set_default_torch_dtype

    _start_groups()
    for group, size, rank in (
        (get_tp_group(), place.tp, place.rank),
        (get_ep_group(), place.tp, place.rank),
        (get_pp_group(), place.pp, place.stage),
    ):
        group.world_size, group.ranks, group.rank, group.rank_in_group = size, list(range(size)), rank, rank
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        yield


def build_model(config: Any, device: str = "cpu") -> torch.nn.Module:
    """Call it, and load the weights, while `acting_as` the rank."""
    from vllm.model_executor.model_loader.utils import initialize_model

    config.compilation_config.static_forward_context.clear()  # the layers of an earlier model
    with torch.device(device):
        model: torch.nn.Module = initialize_model(vllm_config=config)
    return model


@cache
def _start_groups() -> None:
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    distributed: Any = torch.distributed
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(world_size=1, rank=0, local_rank=0, backend="gloo")
        initialize_model_parallel()
