"""Small models of every family, and what each rank should hold of them, worked out in NumPy alone.

Each tensor is declared with the axes of its outputs and inputs, so nothing here reads the rules or guesses
from shapes. A model has a layer in each quantised format, so that one load checks them all.
"""

import json
import re
from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
from harness import summary, write_safetensors

BF16, E4M3, FNUZ = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz
NAMES = {np.float32: "F32", np.float16: "F16", BF16: "BF16", E4M3: "F8_E4M3", FNUZ: "F8_E4M3FNUZ"}
NAMES |= {
    np.int8: "I8",
    np.uint8: "U8",
    np.int32: "I32",
    np.int64: "I64",
    ml_dtypes.float8_e8m0fnu: "F8_E8M0",
}
FLOATS = (np.float32, np.float16, BF16)

HIDDEN, HEADS, KV_HEADS, HEAD, INNER, VOCAB, EXPERTS, BLOCK = 512, 8, 2, 16, 128, 70, 9, 16
SCALED = ("block", "channel", "tensor", "int8_group")
FORMATS = ("bf16", "f32", *SCALED, "gptq", "awq", "packed", "packed_reordered")


@dataclass
class Tensor:
    data: np.ndarray
    split: str = "whole"  # column, row, vocabulary or whole
    out: int | None = None  # the axes that follow the layer's outputs and inputs
    into: int | None = None
    segments: tuple = ((1, None),)  # each one's relative size, and its number of key-value heads
    kind: str = "other"  # linear (its weight), scale, input_scale, cache_scale or other
    stacked: bool = False
    uneven: int = 0  # units that are dealt out in pieces of the same size, until they run out
    first_rank: bool = False
    transposed: bool = False  # by vLLM
    multiplier: np.ndarray | None = None  # a quantised weight's scale for each element


@dataclass
class Model:
    config: dict
    tensors: dict = field(default_factory=dict)
    config_file: str = "config.json"
    skipped: tuple = ()  # by vLLM
    renames: tuple = ()

    def __post_init__(self):
        self.random = np.random.default_rng(4)

    def values(self, dtype, *shape):
        if np.issubdtype(dtype, np.integer):
            return self.random.integers(0, 256, (*shape[:-1], shape[-1] * dtype().nbytes), np.uint8).view(
                dtype
            )
        return self.random.standard_normal(shape, np.float32).astype(dtype)

    def add(self, name, dtype, shape, *args, **kwargs):
        self.tensors[name] = Tensor(self.values(dtype, *shape), *args, **kwargs)
        return self.tensors[name]

    def linear(self, name, n, k, split, form, bias=False, segments=((1, None),), stack=0):
        lead = (stack,) if stack else ()

        def add(leaf, dtype, shape, out=None, into=None, kind="other"):
            full = name + ("." + leaf if not stack else leaf.removeprefix("weight"))
            out, into = (None if axis is None else axis + len(lead) for axis in (out, into))
            return self.add(full, dtype, lead + shape, split, out, into, segments, kind, bool(stack))

        if form in ("bf16", "f32"):
            add("weight", BF16 if form == "bf16" else np.float32, (n, k), 0, 1, "linear")
        elif form in SCALED:
            weight = add("weight", np.int8 if form == "int8_group" else E4M3, (n, k), 0, 1, "linear")
            leaf, rows, cols, axes = {
                "block": ("weight_scale_inv", BLOCK, BLOCK, (0, 1)),
                "channel": ("weight_scale", 1, k, (0, None)),
                "tensor": ("weight_scale", n, k, (None, None)),
                "int8_group": ("weight_scale", 1, 8, (0, 1)),
            }[form]
            grid = (-(-n // rows), -(-k // cols))
            scale = add(leaf, np.float32, () if form == "tensor" else grid, *axes, "scale").data
            weight.multiplier = scale.reshape(lead + grid).repeat(rows, -2).repeat(cols, -1)[..., :n, :k]
            if form == "tensor" and not stack:
                add("input_scale", np.float32, (1,), kind="input_scale")
        elif form in ("gptq", "awq"):
            add("qweight", np.int32, (k // 8, n) if form == "gptq" else (k, n // 8), 1, 0)
            scattered = form == "gptq" and self.config["quantization_config"]["desc_act"]
            add("scales", np.float16, (k // 8, n), 1, None if scattered else 0, "scale")
            add("qzeros", np.int32, (k // 8, n // 8), 1, None if scattered else 0)
            if form == "gptq":
                add("g_idx", np.int32, (k,), None, 0)
        else:
            add("weight_packed", np.int32, (n, k // 8), 0, 1)
            add("weight_scale", BF16, (n, k // 16), 0, 1 if form == "packed" else None, "scale")
            add("weight_shape", np.int64, (2,))
            if form == "packed_reordered":
                add("weight_g_idx", np.int32, (k,), None, 0)
        if bias:
            add("bias", BF16, (n,), 0)

    def attention(self, prefix, form, names=("q_proj", "k_proj", "v_proj", "o_proj"), bias=False):
        q, k, v, o = (f"{prefix}.{name}" for name in names)
        self.linear(q, HEADS * HEAD, HIDDEN, "column", form, bias)
        for name in (k, v):
            self.linear(name, KV_HEADS * HEAD, HIDDEN, "column", form, bias, ((1, KV_HEADS),))
        self.linear(o, HIDDEN, HEADS * HEAD, "row", form, bias)

    def mlp(self, prefix, form, names=("gate_proj", "up_proj", "down_proj")):
        self.linear(f"{prefix}.{names[1]}", INNER, HIDDEN, "column", form)
        self.linear(f"{prefix}.{names[2]}", HIDDEN, INNER, "row", form)
        self.linear(f"{prefix}.{names[0]}", INNER, HIDDEN, "column", form)

    def embeddings(self, *names):
        for name in names:
            self.add(f"{name}.weight", BF16, (VOCAB, HIDDEN), "vocabulary", 0)

    def write(self, folder, data_start=3):
        """Sorted by name, so experts come out of order, and in two files, so scales lie far from weights."""
        files = {}
        for name in sorted(self.tensors):
            file = f"model-0000{1 + ('scale' in name)}-of-00002.safetensors"
            files.setdefault(file, {})[name] = stored(self.tensors[name].data)
        for file, tensors in files.items():
            write_safetensors(folder / file, tensors, data_start=data_start)
        index = {"weight_map": {name: file for file, tensors in files.items() for name in tensors}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / self.config_file).write_text(json.dumps(self.config))
        return folder


def stored(data):
    return NAMES[data.dtype.type], data.shape, data.tobytes()


def gpt2():
    model = Model({"model_type": "gpt2", "n_head": HEADS}, renames=(("^", "transformer."),))
    model.skipped = ("h.0.attn.bias", "h.0.attn.masked_bias")
    model.embeddings("wte")
    model.add("wpe.weight", np.float32, (24, HIDDEN))
    model.add("h.0.attn.bias", np.float32, (1, 1, 24, 24))
    model.add("h.0.attn.masked_bias", np.float32, ())
    for name, k, n, split, parts in (
        ("attn.c_attn", HIDDEN, 3 * HEADS * HEAD, "column", 3),
        ("attn.c_proj", HEADS * HEAD, HIDDEN, "row", 1),
        ("mlp.c_fc", HIDDEN, 200, "column", 1),
        ("mlp.c_proj", 200, HIDDEN, "row", 1),
    ):
        segments = ((1, None),) * parts
        model.add(f"h.0.{name}.weight", np.float32, (k, n), split, 1, 0, segments, "linear", transposed=True)
        model.add(f"h.0.{name}.bias", np.float32, (n,), split, 0, None, segments)
    return model


def gpt_oss(formats):
    inner = 23 * 32  # the last rank gets less
    config = {"model_type": "gpt_oss", "num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS}
    model = Model(config | {"intermediate_size": inner})
    model.renames = (("self_attn", "attn"), ("embed_tokens", "embedding"))
    model.embeddings("model.embed_tokens", "lm_head")
    for packed in (False, True) if "packed" in formats else (False,):
        layer = f"model.layers.{int(packed)}"
        model.attention(f"{layer}.self_attn", "bf16", bias=True)
        model.add(f"{layer}.self_attn.sinks", BF16, (HEADS,), "column", 0)
        model.add(f"{layer}.mlp.router.weight", BF16, (EXPERTS, 64))
        up, down = (f"{layer}.mlp.experts.{name}" for name in ("gate_up_proj", "down_proj"))
        common = {"stacked": True, "uneven": inner // 32 if packed else inner}
        model.add(f"{up}_bias", BF16, (EXPERTS, 2 * inner), "column", 1, **common)
        model.add(f"{down}_bias", BF16, (EXPERTS, 64), "row", 1, first_rank=True, **common)
        for name, n, k, split in ((up, 2 * inner, 64, "column"), (down, 64, inner, "row")):
            if packed:
                model.add(f"{name}_blocks", np.uint8, (EXPERTS, n, k // 32, 16), split, 1, 2, **common)
                model.add(f"{name}_scales", np.uint8, (EXPERTS, n, k // 32), split, 1, 2, **common)
            else:
                model.add(name, BF16, (EXPERTS, k, n), split, 2, 1, kind="linear", transposed=True, **common)
    return model


def consolidated():
    model = Model({"dim": HIDDEN, "n_heads": HEADS, "n_kv_heads": KV_HEADS}, config_file="params.json")
    model.embeddings("tok_embeddings", "output")
    for number, form in enumerate(("bf16", "channel", "tensor")):
        model.attention(f"layers.{number}.attention", form, ("wq", "wk", "wv", "wo"))
        model.mlp(f"layers.{number}.feed_forward", form, ("w1", "w3", "w2"))
        model.add(f"layers.{number}.attention_norm.weight", BF16, (HIDDEN,))
    model.tensors = {
        name.replace("weight_scale", "qscale_weight").replace("input_scale", "qscale_act"): tensor
        for name, tensor in model.tensors.items()
    }
    return model


def add_attention(model, family, prefix, form):
    if family == "phi3":
        segments = ((HEADS, None), (KV_HEADS, KV_HEADS), (KV_HEADS, KV_HEADS))
        model.linear(
            f"{prefix}.qkv_proj", (HEADS + 2 * KV_HEADS) * HEAD, HIDDEN, "column", form, False, segments
        )
        model.linear(f"{prefix}.o_proj", HIDDEN, HEADS * HEAD, "row", form)
    elif family == "deepseek_v3":
        model.linear(f"{prefix}.q_a_proj", 48, HIDDEN, "whole", form)
        model.linear(f"{prefix}.kv_a_proj_with_mqa", 40, HIDDEN, "whole", form)  # a partial block
        model.linear(f"{prefix}.q_b_proj", HEADS * 48, 48, "column", form)
        model.linear(f"{prefix}.kv_b_proj", HEADS * 32, 32, "column", form)
        model.linear(f"{prefix}.o_proj", HIDDEN, HEADS * HEAD, "row", form)
    else:
        model.attention(prefix, form, bias=family == "qwen2")
    if family.startswith("qwen3"):
        model.add(f"{prefix}.q_norm.weight", BF16, (HEAD,))
    if form == "tensor":
        model.add(f"{prefix}.k_scale", np.float32, (), kind="cache_scale")


def add_mlp(model, family, layer, form):
    if family == "phi3":
        model.linear(f"{layer}.mlp.gate_up_proj", 2 * INNER, HIDDEN, "column", form, False, ((1, None),) * 2)
        model.linear(f"{layer}.mlp.down_proj", HIDDEN, INNER, "row", form)
    elif family == "stacked":
        model.add(f"{layer}.mlp.gate.weight", BF16, (EXPERTS, HIDDEN))
        experts = f"{layer}.mlp.experts"
        model.linear(
            f"{experts}.gate_up_proj", 2 * INNER, HIDDEN, "column", form, False, ((1, None),) * 2, EXPERTS
        )
        model.linear(f"{experts}.down_proj", HIDDEN, INNER, "row", form, stack=EXPERTS)
    elif family in MOE_FAMILIES:
        block = f"{layer}.block_sparse_moe" if family == "mixtral" else f"{layer}.mlp"
        model.add(f"{block}.gate.weight", BF16, (EXPERTS, HIDDEN))
        for expert in range(EXPERTS):
            model.mlp(f"{block}.experts.{expert}", form, *[("w1", "w3", "w2")] * (family == "mixtral"))
        if family == "deepseek_v3":
            model.add(f"{block}.gate.e_score_correction_bias", np.float32, (EXPERTS,))
            model.mlp(f"{block}.shared_experts", form)
    else:
        model.mlp(f"{layer}.mlp", form)


MOE_FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "stacked", "gpt_oss")
FAMILIES = ("llama", "mistral", "consolidated", "qwen2", "qwen3", "phi3", "gpt2", *MOE_FAMILIES)


def make_model(family, formats=FORMATS):
    """`stacked` is Qwen3-MoE as transformers 5 keeps it, and `consolidated` Mistral under its own names."""
    special = {"gpt2": gpt2, "gpt_oss": lambda: gpt_oss(formats), "consolidated": consolidated}
    if family in special:
        return special[family]()
    if family == "stacked":
        formats = [form for form in formats if form in ("bf16", *SCALED)]
    config = {
        "model_type": "qwen3_moe" if family == "stacked" else family,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "num_hidden_layers": len(formats),
        "tie_word_embeddings": family == "qwen3",
        "quantization_config": {
            "weight_block_size": [BLOCK, BLOCK],
            "desc_act": family in ("qwen2", "mixtral"),
        },
    }
    model = Model(config, skipped=("model.rotary_emb.inv_freq", *["lm_head.weight"] * (family == "qwen3")))
    model.embeddings("model.embed_tokens", "lm_head")
    model.add("model.rotary_emb.inv_freq", np.float32, (HEAD // 2,))
    for number, form in enumerate(formats):
        layer = f"model.layers.{number}"
        model.add(f"{layer}.input_layernorm.weight", BF16, (HIDDEN,))
        add_attention(model, family, f"{layer}.self_attn", form)
        add_mlp(model, family, layer, form)
    if family == "deepseek_v3":
        config["num_nextn_predict_layers"] = 1
        draft = f"model.layers.{len(formats)}"
        model.embeddings(f"{draft}.shared_head.head")
        model.add(f"{draft}.eh_proj.weight", BF16, (16, 32))
        model.skipped += (f"{draft}.shared_head.head.weight", f"{draft}.eh_proj.weight")
    if family == "mistral":
        model.config = {"model_type": "mistral3", "num_attention_heads": 3, "text_config": config}
        model.add("vision_tower.layers.0.attention.q_proj.bias", BF16, (30,))
    return model


def converted(model, convert):
    """A model whose whole tensors went through convert(name, tensor), which gives {name: tensor}."""
    parts = [convert(name, tensor) for name, tensor in model.tensors.items()]
    return replace(model, tensors={name: tensor for part in parts for name, tensor in part.items()})


def cast(dtype):
    def convert(name, tensor):
        castable = tensor.data.dtype.type in FLOATS and not tensor.kind.endswith("scale")
        castable = castable and not name.endswith("correction_bias")
        return {name: replace(tensor, data=tensor.data.astype(dtype)) if castable else tensor}

    return convert


def dequantize(name, tensor):
    if tensor.multiplier is not None:
        tensor = replace(tensor, data=(tensor.data.astype(np.float32) * tensor.multiplier).astype(BF16))
    return {} if tensor.kind in ("scale", "input_scale") else {name: tensor}


def to_fnuz(model):
    def convert(name, tensor):
        if tensor.data.dtype == E4M3:
            codes = tensor.data.view(np.uint8)
            return {name: replace(tensor, data=np.where(codes == 0x80, np.uint8(0), codes).view(FNUZ))}
        weight = model.tensors.get(re.sub(r"_scale(_inv)?$", "", name.replace("input_scale", "weight")))
        of_e4m3 = tensor.kind.endswith("scale") and weight is not None and weight.data.dtype == E4M3
        doubled = of_e4m3 or tensor.kind == "cache_scale"
        return {name: replace(tensor, data=tensor.data * np.float32(2)) if doubled else tensor}

    return convert


def quantize(dtype, largest, per_tensor):
    def convert(name, tensor):
        if tensor.kind != "linear":
            return {name: tensor}
        values = tensor.data.astype(np.float32)
        scale = np.abs(values).max((-2, -1) if per_tensor else tensor.into, keepdims=True) / np.float32(
            largest
        )
        codes = np.clip(values / scale, -largest, largest)
        codes = (np.rint(codes) if dtype == np.int8 else codes).astype(dtype)
        scale = scale.reshape(1) if per_tensor and not tensor.stacked else scale
        return {
            name: replace(tensor, data=codes),
            f"{name}_scale": replace(
                tensor, data=scale, kind="scale", into=None, out=None if per_tensor else tensor.out
            ),
        }

    return convert


def expert_number(name):
    found = re.search(r"\.experts\.(\d+)\.", name)
    return int(found[1]) if found else None


def slice_of(name, tensor, tp, rank, held):
    """None if the rank doesn't have the tensor. `held` are its experts, if it has whole ones."""
    data = tensor.data
    if held and expert_number(name) is not None:
        return data if expert_number(name) in held else None
    if held and tensor.stacked:
        return data[held]
    if tensor.first_rank and rank > 0:
        return np.zeros_like(data)
    axis = tensor.into if tensor.split == "row" else tensor.out
    if tp == 1 or tensor.split == "whole" or axis is None:
        return data
    data = np.moveaxis(data, axis, 0)
    if tensor.split == "vocabulary":
        data = np.concatenate([data, np.zeros((-len(data) % 64, *data.shape[1:]), data.dtype)])
    if tensor.uneven:
        size = -(-tensor.uneven // tp) * (len(data) // tensor.uneven)
        return np.moveaxis(data[rank * size : (rank + 1) * size], 0, axis)
    ends = np.cumsum([size for size, _ in tensor.segments])
    pieces = []
    segments = np.split(data, ends[:-1] * len(data) // ends[-1])
    for segment, (_, heads) in zip(segments, tensor.segments, strict=True):
        count = min(heads or tp, tp)
        pieces.append(np.split(segment, count)[rank * count // tp])
    return np.moveaxis(np.concatenate(pieces), 0, axis)


FUSED = (
    (r"experts\.\d+\.(gate_proj|w1)\.", "experts.w13_", 0),
    (r"experts\.\d+\.(up_proj|w3)\.", "experts.w13_", 1),
    (r"experts\.\d+\.(down_proj|w2)\.", "experts.w2_", None),
    *((rf"\.{name}_proj\.", ".qkv_proj.", slot) for slot, name in enumerate("qkv")),
    *((rf"\.{name}_proj\.", ".gate_up_proj.", slot) for slot, name in enumerate(("gate", "up"))),
    (r"\.q_a_proj\.", ".fused_qkv_a_proj.", 0),
    (r"\.kv_a_proj_with_mqa\.", ".fused_qkv_a_proj.", 1),
)
STACKED_LEAVES = {"": "weight", "_blocks": "weight", "_bias": "bias", "_scale_inv": "weight_scale_inv"}


def join_slots(slots):
    tensors = [slots[slot] for slot in sorted(slots, key=str)]
    arrays = [tensor.data for tensor in tensors]
    if None in slots:
        return arrays[0].reshape(()) if arrays[0].size == 1 else arrays[0]
    if arrays[0].size == 1 and tensors[0].out is None:
        return np.array([array.item() for array in arrays], arrays[0].dtype)
    return arrays[-1] if tensors[0].out is None else np.concatenate(arrays, tensors[0].out)


def for_vllm(model, tensors):
    result, groups = {}, {}
    for name, tensor in tensors.items():
        if name in model.skipped:
            continue
        if tensor.transposed and tensor.data.ndim > 1:
            tensor = replace(tensor, data=tensor.data.swapaxes(-1, -2))
        if name.endswith("_blocks"):
            tensor = replace(tensor, data=tensor.data.reshape(*tensor.data.shape[:2], -1))
        for old, new in model.renames:
            name = re.sub(old, new, name)
        fused = next((entry for entry in FUSED if re.search(entry[0], name) and "vision" not in name), None)
        if tensor.stacked:
            start, projection, leaf = re.fullmatch(r"(.*)(gate_up_proj|down_proj)(.*)", name).groups()
            short = "w2" if projection == "down_proj" else "w13"
            result[f"{start}{short}_{STACKED_LEAVES.get(leaf, 'weight_scale')}"] = tensor
        elif fused:
            experts = groups.setdefault(re.sub(*fused[:2], name), {})
            experts.setdefault(expert_number(name), {})[fused[2]] = tensor
        else:
            result[name] = tensor
    for name, experts in groups.items():
        joined = [join_slots(experts[number]) for number in sorted(experts)]
        example = next(iter(next(iter(experts.values())).values()))
        result[name] = replace(example, data=joined[0] if None in experts else np.stack(joined))
    return result


def rank_tensors(model, tp, rank, ep=False, vllm=False):
    experts = np.array_split(np.arange(EXPERTS), tp)[rank].tolist() if ep else None
    slices = {name: slice_of(name, tensor, tp, rank, experts) for name, tensor in model.tensors.items()}
    held = {
        name: replace(model.tensors[name], data=data) for name, data in slices.items() if data is not None
    }
    return for_vllm(model, held) if vllm else held


def checksums(tensors):
    return summary({name: stored(tensor.data) for name, tensor in tensors.items()})


def row_strides(tensors):
    """{name: bytes} of the tensors that --pad-rows widens."""
    strides = {}
    for name, tensor in tensors.items():
        types = FLOATS if ".experts." in name else (E4M3, FNUZ)
        if tensor.kind == "linear" and tensor.data.dtype.type in types:
            row = tensor.data.shape[-1] * tensor.data.itemsize
            strides |= {name: row + 256} if row % 512 == 0 else {}
    return strides
