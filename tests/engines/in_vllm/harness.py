"""Loads a checkpoint into vLLM's own model, as one rank, and compares the results."""

from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from fstload.vllm.offline import Place, acting_as, build_model, configure
from fstload.vllm.spill import Spill

ALONE = Place()
TP2 = [Place(tp=2, rank=rank) for rank in range(2)]
EP2 = [Place(tp=2, rank=rank, ep=True) for rank in range(2)]
PP2 = [Place(pp=2, stage=stage) for stage in range(2)]


@dataclass
class Loaded:
    model: torch.nn.Module
    config: Any
    loader: Any

    @property
    def tensors(self):
        everything = (*self.model.named_parameters(remove_duplicate=False), *self.model.named_buffers())
        return {name: tensor.data for name, tensor in everything}


def bytes_of(tensor):
    return tensor.contiguous().reshape(-1).view(torch.uint8)


def build_draft(config):
    from vllm.model_executor.model_loader.utils import initialize_model

    return initialize_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)


def load(folder, load_format, place=ALONE, extra=None, prepare=None, pattern=0x3C, **arguments):
    """With no `pattern`, the parameters start as in fst-vllm-shard. A draft takes its target's place."""
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.models import utils

    # vLLM remembers a stage's missing layers by the model's id, which a new model may inherit.
    utils._model_to_pp_missing_layer_names.clear()
    arguments = dict(dtype="bfloat16", max_model_len=128, use_tqdm_on_load=False) | arguments
    arguments = deepcopy(arguments)  # vLLM adds to the dictionaries among them
    config = configure(
        str(folder), place, load_format=load_format, model_loader_extra_config=extra or {}, **arguments
    )
    with acting_as(place, config):
        with Spill(folder) if pattern is None else nullcontext():
            model = build_draft(config) if config.speculative_config else build_model(config)
        # What no loader writes must be equal too, and what one forgets must not be equal by luck.
        for parameter in model.parameters():
            if pattern is not None and not parameter.is_meta:
                parameter.data.view(-1).view(torch.uint8).fill_(pattern)
        if prepare:
            prepare(model)
        loader = get_model_loader(config.load_config)
        draft = config.speculative_config
        loader.load_weights(model, draft.draft_model_config if draft else config.model_config)
    return Loaded(model, config, loader)


def assert_same(ours, reference):
    ours, reference = ours.tensors, reference.tensors
    assert ours.keys() == reference.keys()
    differing = [
        name
        for name, tensor in reference.items()
        if (ours[name].dtype, ours[name].shape) != (tensor.dtype, tensor.shape)
        or not torch.equal(bytes_of(ours[name]), bytes_of(tensor))
    ]
    assert differing == []


def assert_loads_as_default(folder, place=ALONE, recorded=0.95, **arguments):
    """`recorded` is the least share of the bytes that fst must have copied, and not left to PyTorch."""
    ours = load(folder, "fst", place, **arguments)
    arguments.pop("extra", None)
    assert_same(ours, load(folder, "auto", place, **arguments))
    totals = ours.loader.totals
    loaded = totals.sum_of("bytes_loaded")
    assert loaded > 0
    assert loaded >= recorded * (loaded + totals.unrecorded_bytes)
    return ours


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
