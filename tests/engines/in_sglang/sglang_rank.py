"""One rank of SGLang on the CPU, which builds models and loads them both ways.

As a program, it is one of several real ranks: sglang_rank.py RANK TP EP RENDEZVOUS FOLDER...
"""

import json
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import init_distributed_environment, parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe import initialize_moe_config
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import loader as loaders
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, get_model, get_parallel, publish
from sglang.srt.server_args import ServerArgs

CPU = DeviceConfig("cpu")


@dataclass
class Loaded:
    model: torch.nn.Module
    loader: Any

    @property
    def bytes(self):
        parameters = self.model.named_parameters(remove_duplicate=False)
        return {name: each.data.contiguous().view(-1).view(torch.uint8) for name, each in parameters}


def start(folder, rendezvous, rank=0, tp=1, ep=1):
    load_plugins()
    arguments = ServerArgs(
        model_path=str(folder), device="cpu", attention_backend="torch_native", tp_size=tp, ep_size=ep
    )
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=0))
    initialize_moe_config()
    init_distributed_environment(tp, rank, f"file://{rendezvous}", rank, "gloo")
    make_group = parallel_state.init_model_parallel_group

    def without_nccl(*positional, **keywords):
        return make_group(*positional, **keywords | dict(use_pynccl=False, use_custom_allreduce=False))

    with patch.object(parallel_state, "init_model_parallel_group", without_nccl):
        parallel_state.initialize_model_parallel()
    initialize_dp_attention(arguments)


def load(folder, load_format, extra=None):
    config = ModelConfig(str(folder), dtype="bfloat16")
    load_config = LoadConfig(load_format=load_format, model_loader_extra_config=json.dumps(extra or {}))
    loader = loaders.get_model_loader(load_config, config)
    experts = expert_location.compute_initial_expert_location_metadata(config, get_parallel().moe_ep_rank)
    expert_location.set_global_expert_location_metadata(experts, allow_overwrite=True)
    with get_model().override(shared_experts=loaders.resolve_model_shared_experts(config, load_config)):
        model = loader.construct_model(model_config=config, device_config=CPU)
        for parameter in model.parameters():  # What one loader forgets must not be equal by luck.
            parameter.data.view(-1).view(torch.uint8).fill_(0x3C)
        # Repacking takes kernels that are not installed.
        with patch.object(loaders.DefaultModelLoader, "postprocess_weights"):
            loader.load_weights(model=model, model_config=config, device_config=CPU)
    return Loaded(model, loader)


def update(loaded, old_folder, new_folder, extra):
    """As a server that was started on `old_folder` with --load-format fst does. Gives (success, message)."""
    settings = dict(load_format="fst", model_loader_extra_config=json.dumps(extra))
    runner = SimpleNamespace(load_config=LoadConfig(**settings))
    updater = WeightUpdater(
        tp_rank=0,
        device="cpu",
        gpu_id=0,
        model_config=ModelConfig(str(old_folder), dtype="bfloat16"),
        custom_weight_loaders={},
        get_model=lambda: loaded.model,
        update_model_fields=Mock(),
        recapture_cuda_graph=Mock(),
        get_model_runner=lambda: runner,
    )
    unprocessed = staticmethod(lambda model, target_device: None)
    with (
        get_model().override(**settings),
        patch.object(loaders.DefaultModelLoader, "postprocess_weights", unprocessed),
    ):
        return updater.update_weights_from_disk(str(new_folder), "fst")


def assert_same(ours, reference):
    ours, reference = ours.bytes, reference.bytes
    assert ours.keys() == reference.keys()
    differing = [name for name in reference if not torch.equal(ours[name], reference[name])]
    assert not differing, differing


def assert_loads_as_default(folder, extra=None):
    """Gives the share of the bytes that fst copied, and did not leave to PyTorch."""
    ours = load(folder, "fst", extra)
    assert_same(ours, load(folder, "auto"))
    loaded = ours.loader.totals.sum_of("bytes_loaded")
    return loaded / (loaded + ours.loader.totals.unrecorded_bytes)


if __name__ == "__main__":
    rendezvous, *folders = sys.argv[4:]
    start(folders[0], rendezvous, *map(int, sys.argv[1:4]))
    print(json.dumps([assert_loads_as_default(folder) for folder in folders]))
