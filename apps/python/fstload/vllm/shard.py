"""fst-vllm-shard: writes each rank's parameters as the installed vLLM lays them out."""

import argparse
import gc
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import fstload

# Other methods choose their parameters' form by the GPU's kernels, which can't be known without the GPU.
_PORTABLE_QUANTIZATIONS = (None, "fp8")
_EXPERT_ALIGNMENT = 128
_WEIGHTS = (
    ".safetensors",
    ".safetensors.index.json",
    ".bin",
    ".bin.index.json",
    ".pt",
    ".pth",
    ".gguf",
    ".fstpack",
)
# vLLM's default loader would pass over experts under their own names without a word. This index stops it.
_GUARD_INDEX = (
    '{"weight_map": {"": "serve-these-shards-with-load-format-fst-or-sharded_state.safetensors"}}\n'
)
_SERVE_PLAIN = "Serve the checkpoint itself with --load-format fst, which reads only each rank's slices."


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fst-vllm-shard", description=__doc__.partition(": ")[2])
    parser.add_argument("model", help="a model's folder, or its name on the Hugging Face Hub")
    parser.add_argument("folder", type=Path, help="where to write; it must be new or empty")
    parser.add_argument("--tp", type=int, required=True, help="the --tensor-parallel-size to serve with")
    parser.add_argument("--ep", action="store_true", help="for serving with --enable-expert-parallel")
    parser.add_argument("--dtype", default="auto", help="as vLLM's")
    parser.add_argument("--trust-remote-code", action="store_true", help="as vLLM's")
    parser.add_argument("--check", metavar="MANIFEST", help="check the checkpoint against this first")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--pack", action="store_true", help="compress without loss, for --load-format fst only")
    form.add_argument("--part-bytes", type=int, default=5_000_000_000, help="the most data in one file")
    options = parser.parse_args(arguments)
    if options.tp < 1:
        parser.error("--tp must be 1 or more")
    try:
        _write_folder(options)
    except (fstload.Error, OSError, ValueError) as error:  # vLLM refuses a configuration with a ValueError
        print(f"error: {error}", file=sys.stderr)
        return getattr(error, "exit_code", 1 if isinstance(error, OSError) else 2)
    print(f"{options.folder}: saved {options.tp} ranks of {options.model}")
    return 0


def _write_folder(options: argparse.Namespace) -> None:
    """The folder appears whole, or not at all."""
    folder: Path = options.folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise fstload.UsageError(
            f"{options.folder} exists and is not an empty folder. Remove it, or name another."
        )
    if find_spec("vllm") is None:
        raise fstload.UnavailableError(
            "vLLM is not installed. Install the release that will serve the shards."
        )
    from fstload.vllm.offline import use_stand_in_platform

    use_stand_in_platform()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.fst-shards-", dir=folder.parent) as hidden:
        staging = Path(hidden) / "ranks"
        staging.mkdir()
        packed = Path(hidden) / "packed"
        identity = None
        for rank in range(options.tp):
            config, identity = _write_rank(options, rank, staging, identity)
            gc.collect()  # The model's files take as much room as its shard.
            if options.pack:
                _pack_rank(rank, staging, packed)
        if options.pack:
            staging = packed
        else:
            (staging / "model.safetensors.index.json").write_text(_GUARD_INDEX)
        _copy_model_files(config.model_config, staging)
        staging.rename(folder)


def _write_rank(
    options: argparse.Namespace, rank: int, folder: Path, identity: str | None
) -> tuple[Any, str]:
    from fstload.vllm.loader import FstLoader
    from fstload.vllm.offline import Place, acting_as, build_model, configure
    from fstload.vllm.saved_state import layout_of, state_of
    from fstload.vllm.shard_files import checksum, digest, write_rank
    from fstload.vllm.spill import Spill

    place = Place(tp=options.tp, rank=rank, ep=options.ep)
    config = configure(
        options.model,
        place,
        dtype=options.dtype,
        trust_remote_code=options.trust_remote_code,
        model_loader_extra_config={"check": options.check if rank == 0 else None},
    )
    if (method := config.model_config.quantization) not in _PORTABLE_QUANTIZATIONS:
        raise fstload.UsageError(
            f"{options.model} is quantised with {method}, whose layout depends on the GPU. {_SERVE_PLAIN}"
        )
    with acting_as(place, config):
        with Spill(folder.parent):
            model = build_model(config)
        if "cpu" in type(model).__module__.split("."):
            raise fstload.UsageError(
                f"vLLM builds {options.model} with other code for each kind of device. {_SERVE_PLAIN}"
            )
        _refuse_paddable_experts(model, options)
        saved = model.state_dict().keys()
        unsaved = {name: checksum(buffer) for name, buffer in model.named_buffers() if name not in saved}
        FstLoader(config.load_config).load_weights(model, config.model_config)
    for name, buffer in model.named_buffers():
        if name not in saved and unsaved.get(name) != checksum(buffer):
            raise fstload.UsageError(
                f"loading {options.model} sets {name!r}, which vLLM leaves out of a saved state. "
                f"{_SERVE_PLAIN}"
            )
    _refuse_unwritten_weights(model, options)
    state, layout = state_of(model), layout_of(model)
    # The first rank's values name the set, so ranks of two fine-tunes of a model don't pass for one.
    identity = identity or digest(
        [options.tp, layout, {name: checksum(each) for name, each in state.items()}]
    )
    settings = f"fst-vllm-shard tp={options.tp}{' ep' * options.ep}"
    metadata = {
        "fst.tp": str(options.tp),
        "fst.set": identity,
        "fst.settings": settings,
        "fst.layout": "vllm",
    }
    write_rank(folder, rank, state, metadata | layout, options.part_bytes)
    return config, identity


def _pack_rank(rank: int, plain: Path, packed: Path) -> None:
    fstload.load(plain, "cpu", rank=rank, stream=True, save=packed, pack=True)
    for file in plain.iterdir():
        file.unlink()


def _refuse_unwritten_weights(model: Any, options: argparse.Namespace) -> None:
    """vLLM doesn't miss a linear layer that the checkpoint lacks, and its zeros would get valid checksums."""
    import torch

    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.dim() > 1 and parameter.numel():
            rows = parameter.data.flatten(0, -2).split(1024)
            if not any(some.contiguous().view(torch.uint8).any() for some in rows):
                raise fstload.CheckpointError(
                    f"{name!r} is all zero after loading {options.model}, which seems to lack it. Download "
                    "the model again or, if it is meant to be zero, serve the checkpoint itself."
                )


def _refuse_paddable_experts(model: Any, options: argparse.Namespace) -> None:
    """sharded_state would fill a corner of the padded parameter, and so put up's rows among gate's."""
    for module in model.modules():
        if experts := getattr(module, "moe_config", None):
            width = getattr(experts, "intermediate_size_per_partition_unpadded", None)
            if (width := width or experts.intermediate_size_per_partition) % _EXPERT_ALIGNMENT:
                raise fstload.UsageError(
                    f"a rank would hold {width} rows of each expert of {options.model}, and some GPUs' "
                    f"kernels pad that to a multiple of {_EXPERT_ALIGNMENT}. Try --ep or a smaller --tp. "
                    f"{_SERVE_PLAIN}"
                )


def _copy_model_files(model_config: Any, folder: Path) -> None:
    from huggingface_hub import snapshot_download

    source = model_config.model
    if not os.path.isdir(source):
        source = snapshot_download(source, ignore_patterns=[*(f"*{end}" for end in _WEIGHTS), "*/*"])
    for path in Path(source).iterdir():
        if path.is_file() and not path.name.startswith(".") and not path.name.endswith(_WEIGHTS):
            shutil.copyfile(path, folder / path.name)
    if (folder / "modules.json").exists():  # An embedding model's pooling and projection lie in subfolders.
        for module in json.loads((folder / "modules.json").read_bytes()):
            name = Path(module.get("path", "")).name
            if name not in ("", "..") and not os.path.isdir(model_config.model):
                snapshot_download(model_config.model, revision=Path(source).name, allow_patterns=f"{name}/*")
            if name not in ("", "..") and Path(source, name).is_dir():
                shutil.copytree(Path(source, name), folder / name)
    if not (folder / "config.json").exists():
        return
    # The shards hold what vLLM decided from the checkpoint and the options, and it must decide so again.
    config = json.loads((folder / "config.json").read_text())
    for each in (config, config.get("text_config") or {}):
        each["dtype"] = each["torch_dtype"] = str(model_config.dtype).removeprefix("torch.")
        if getattr(model_config, "word_embeddings_untied_by_checkpoint", False):
            each["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


if __name__ == "__main__":
    sys.exit(main())
