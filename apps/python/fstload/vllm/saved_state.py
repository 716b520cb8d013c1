"""Folders that hold each rank's parameters as vLLM lays them out: vLLM's own, and fst-vllm-shard's."""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader import ShardedStateLoader

import fstload
from fstload._engine.files import RANK_FILE, has_other_weights, is_plain
from fstload._recording import Recorder
from fstload._remote import RemoteModel
from fstload.vllm.shard_files import digest
from fstload.vllm.versions import installed_version

FORMAT_VERSION = 1  # of the keys that layout_of gives

_REMEDY = "Serve the original checkpoint, or write its shards with fst-vllm-shard."


def state_of(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The tensors that vLLM saves: of those that share memory, one."""
    return dict(ShardedStateLoader._filter_subtensors(model.state_dict()))


def layout_of(model: torch.nn.Module) -> dict[str, str]:
    """What decides the order of a parameter's values, beyond its name, type and shape."""
    methods = {type(module.quant_method).__name__ for module in model.modules() if _has_method(module)}
    experts = [config for module in model.modules() if (config := getattr(module, "moe_config", None))]
    # Which experts this rank holds, and in which order. vLLM doesn't save that.
    placement = [buffer.tolist() for name, buffer in model.named_buffers() if name.endswith("expert_map")]
    return {
        "fst.vllm.format": str(FORMAT_VERSION),
        "fst.vllm.version": installed_version(),
        "fst.vllm.model": f"{type(model).__module__}.{type(model).__name__}",
        "fst.vllm.methods": " ".join(sorted(name for name in methods if not name.startswith("Unquantized"))),
        "fst.vllm.experts": "whole" if any(config.use_ep for config in experts) else "sliced",
        "fst.vllm.placement": digest(placement),
    }


def _has_method(module: torch.nn.Module) -> bool:
    return getattr(module, "quant_method", None) is not None


def _rank_files(folder: str, remote: RemoteModel | None) -> dict[tuple[int, int], list[str]]:
    """By stage and rank. Nothing if there are other weights, which is what vLLM would load."""
    files: dict[tuple[int, int], list[str]] = defaultdict(list)
    names = sorted(remote.versions if remote else os.listdir(folder) if os.path.isdir(folder) else [])
    for name in () if has_other_weights(names) else names:
        if match := RANK_FILE.fullmatch(name):
            files[int(match[1] or 0), int(match[2])].append(name)
    return dict(files)


@dataclass
class SavedState:
    """This rank's part of such a folder."""

    folder: str
    paths: list[str]
    options: dict[str, Any]  # with which `paths` give this rank alone
    remote: RemoteModel | None = None

    @classmethod
    def find(
        cls, folder: str, options: Mapping[str, Any], remote: RemoteModel | None = None
    ) -> "SavedState | None":
        files = _rank_files(folder, remote)
        path_of = remote.url_of if remote else partial(os.path.join, folder)
        if not files or is_plain(fstload.open(path_of(min(files.values())[0]), **options).metadata or {}):
            return None
        stages, ranks = get_pp_group(), get_tp_group()
        own = files.get((stages.rank_in_group, ranks.rank_in_group))
        # A machine may hold only its own ranks' files, so fewer than expected prove nothing.
        if own is None or any(s >= stages.world_size or r >= ranks.world_size for s, r in files):
            raise fstload.UsageError(
                f"{folder} holds files of {len({s for s, _ in files})} pipeline stages and "
                f"{len({r for _, r in files})} tensor-parallel ranks, but this is rank {ranks.rank_in_group} "
                f"of {ranks.world_size} in stage {stages.rank_in_group} of {stages.world_size}. Serve it "
                "with the sizes that it was saved for."
            )
        if own[0].startswith("model-pp-"):
            return cls(folder, [path_of(name) for name in own], dict(options), remote)
        # Given the folder, fst also compares this rank's save with another's.
        return cls(
            folder,
            [remote.url if remote else folder],
            {**options, "rank": ranks.rank_in_group, "variant": "ranks"},
            remote,
        )

    def load(self, model: torch.nn.Module, model_config: Any, recorder: Recorder) -> None:
        """Call it during the recorder's recording."""
        checkpoint = fstload.open(self.paths, **self.options)
        if self.remote:
            self.remote.require_same(checkpoint)
        self._require_layout(checkpoint.metadata or {}, model)
        state = state_of(model)
        tensors = dict(recorder.tensors(checkpoint))
        for name, source in self._sources(checkpoint, model, state, model_config).items():
            destination, tensor = state[name], tensors[source]
            if destination.is_meta:
                raise fstload.UsageError(
                    f"{self.folder} holds saved ranks, which vLLM cannot quantise as it loads. {_REMEDY}"
                )
            # vLLM's own loader would fill a corner of a larger parameter, which is wrong for a fused one.
            if tensor.shape != destination.shape and not tensor.numel() == destination.numel() == 1:
                raise fstload.CheckpointError(
                    f"{checkpoint.tensors[source].file}: tensor {source!r} has the shape "
                    f"{list(tensor.shape)}, but vLLM's parameter has {list(destination.shape)}. It was saved "
                    f"for another parallel size, or for kernels that pad or repack it otherwise. {_REMEDY}"
                )
            if tensor.dtype != destination.dtype and 1 in (tensor.itemsize, destination.itemsize):
                raise fstload.CheckpointError(
                    f"{checkpoint.tensors[source].file}: tensor {source!r} is {tensor.dtype}, but vLLM's "
                    f"parameter is {destination.dtype}, and a cast would ignore its scales. {_REMEDY}"
                )
            destination.copy_(tensor.view(destination.shape))

    def _require_layout(self, metadata: Mapping[str, str], model: torch.nn.Module) -> None:
        if "fst.version" not in metadata:
            return  # vLLM records nothing
        if "fst.layout" not in metadata or "layout=vllm" in metadata.get("fst.settings", ""):
            raise fstload.UsageError(
                f"{self.folder} was cut by fst-load's own rules, which need not be this vLLM's. {_REMEDY}"
            )
        expected = {"fst.tp": str(get_tp_group().world_size)}
        # Shards that were converted have lost these keys, and so are refused.
        if "fst.vllm.format" in metadata or "fst-vllm-shard" in metadata.get("fst.settings", ""):
            expected |= layout_of(model)
        for key, value in expected.items():
            if metadata.get(key) != value:
                raise fstload.UsageError(
                    f"{self.folder} was saved with {key} {metadata.get(key)!r}, and here that is {value!r}, "
                    f"so its values may lie in another order. {_REMEDY}"
                )

    def _sources(
        self,
        checkpoint: fstload.Checkpoint,
        model: torch.nn.Module,
        state: Mapping[str, torch.Tensor],
        model_config: Any,
    ) -> dict[str, str]:
        """The saved tensor for each of the model's."""
        saved = set(checkpoint.tensors)
        sources = {name: name for name in checkpoint.tensors if name in state}
        missing = sorted(state.keys() - saved)
        # Tied embeddings are saved as the head. Seeing a head, vLLM unties them for every format but its own
        # sharded ones, and ties them again once it finds them equal.
        if getattr(model_config, "word_embeddings_untied_by_checkpoint", False) and len(missing) == 1:
            heads = [name for name in saved if name.endswith("lm_head.weight")]
            owner = model.get_submodule(missing[0].rpartition(".")[0])
            if len(heads) == 1 and isinstance(owner, VocabParallelEmbedding):
                sources[missing.pop()] = heads[0]
        extra = sorted(saved - state.keys())
        for names, fault in ((missing, "lacks {} of vLLM's"), (extra, "holds {} that vLLM's model lacks")):
            if names:
                raise fstload.CheckpointError(
                    f"{self.folder}: this rank's state {fault.format(f'{len(names)} tensors')}, such as "
                    f"{', '.join(names[:5])}. A part is missing, or another release of vLLM saved it. "
                    f"{_REMEDY}"
                )
        return sources
