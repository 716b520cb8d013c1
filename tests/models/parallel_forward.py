"""Runs a transformers model as tensor-parallel ranks would, on the slices that fst gives them.

Nothing here knows a rule. Every value of the saved model is its own serial number, so a rank's tensors say
which values it holds, whatever names and shapes they were saved under. A rank then runs each block of the
model with its own values and with noise in place of all others. The ranks' results add up to the whole
block's only if each of them holds everything that its heads, channels and experts need.
"""

import re
from dataclasses import dataclass

import torch

import fstload

# The layers that end a block, and whose results the ranks add up.
SUMMED = re.compile(r"(^|\.)(o_proj|o_b_proj|out_proj|down_proj|c_proj|dense|fc2|w2|wo)(\.weight)?$")
LARGEST_EXACT_FLOAT = 2**24


def stored_tensors(model):
    """By name, with a tied weight once."""
    unique = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            unique.setdefault(id(tensor), (name, tensor.data))
    return dict(unique.values())


def save_numbered(model, folder):
    """Gives each tensor's serial numbers. They start at 1, since padding is 0."""
    tensors = stored_tensors(model)
    values = {name: tensor.clone() for name, tensor in tensors.items()}
    numbers, count = {}, 1
    for name, tensor in tensors.items():
        numbers[name] = torch.arange(count, count + tensor.numel()).view(tensor.shape)
        tensor.copy_(numbers[name])
        count += tensor.numel()
    assert count < LARGEST_EXACT_FLOAT
    model.save_pretrained(folder)
    for name, tensor in tensors.items():
        tensor.copy_(values[name])
    return numbers


def held_numbers(tensors):
    """A mask over all serial numbers."""
    held = torch.zeros(LARGEST_EXACT_FLOAT, dtype=torch.bool)
    for tensor in tensors:
        if tensor.is_floating_point():
            held[tensor.long().flatten()] = True
    held[0] = False
    return held


def assert_in_order(name, piece, whole):
    """A rank's heads and segments must come in the order of the whole tensor's, with any padding last."""
    for axis in (axis for axis in range(piece.ndim) if piece.shape[axis] != whole.shape[axis]):
        entries, kept = (each.movedim(axis, 0).reshape(each.shape[axis], -1) for each in (whole, piece))
        expected = entries[torch.isin(entries[:, 0], kept[:, 0])]
        assert torch.equal(kept[: len(expected)], expected), name
        assert not kept[len(expected) :].any(), name


def load_ranks(folder, tp, **options):
    """Each rank's tensors by name."""
    whole = fstload.load(folder, device="cpu")
    loaded = fstload.load(folder, device="cpu", tp=tp, **options)
    ranks = [{name: torch.from_dlpack(tensor) for name, tensor in rank.items()} for rank in loaded.ranks.values()]
    for rank in ranks:
        for name, piece in rank.items():
            assert_in_order(name, piece, torch.from_dlpack(whole[name]))
    return ranks


@dataclass
class Call:
    arguments: tuple
    keywords: dict
    result: torch.Tensor


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


class ParallelForward:
    """Judges the ways of sharing out one model, which `folder` then holds in serial numbers."""

    def __init__(self, model, folder):
        self.model = model
        self.tensors = stored_tensors(model)
        self.numbers = save_numbered(model, folder)
        self.calls = None

    def block_of(self, tensor):
        """The module of a numbered layer that a tensor lies in, or None."""
        found = re.match(r".*?\.\d+\.[^.]+(?=\.)", tensor)
        return found and found[0]

    def record_calls(self):
        torch.manual_seed(0)
        for name, _ in self.model.named_parameters():
            tensor = self.tensors[name]
            tensor.normal_(std=0.15).add_(1 if tensor.ndim == 1 and "norm" in name else 0)
        self.calls = {}

        def recorder(block):
            def record(_, arguments, keywords, result):
                self.calls.setdefault(block, Call(arguments, keywords, first_tensor(result).clone()))

            return record

        blocks = {self.block_of(name) for name in self.tensors} - {None}
        hooks = [
            self.model.get_submodule(block).register_forward_hook(recorder(block), with_kwargs=True)
            for block in blocks
        ]
        self.model(input_ids=torch.randint(3, 90, (1, 24)), use_cache=False)
        for hook in hooks:
            hook.remove()

    def run(self, block, replacements):
        call = self.calls[block]
        own = {name.removeprefix(block + "."): tensor for name, tensor in replacements.items()}
        module = self.model.get_submodule(block)
        return first_tensor(torch.func.functional_call(module, own, call.arguments, call.keywords))

    def sum_over_ranks(self, block, masks):
        """What no summed layer adds, such as its bias, counts once."""
        summed = {name for name in masks if SUMMED.search(name)}
        rest = self.run(block, {name: torch.zeros_like(self.tensors[name]) for name in summed})
        total = rest.clone()
        for rank in range(len(next(iter(masks.values())))):
            own = {}
            for name, held in masks.items():
                tensor = self.tensors[name]
                noise = torch.randn_like(tensor) * (0 if name in summed else 0.15)
                own[name] = torch.where(held[rank], tensor, noise)
            total += self.run(block, own) - rest
        return total

    @torch.no_grad()
    def judge(self, ranks):
        """Gives the blocks that are split rightly, and those that are split wrongly."""
        held = [held_numbers(rank.values()) for rank in ranks]
        blocks = {}
        for name, numbers in self.numbers.items():
            masks = torch.stack([each[numbers] for each in held])
            # A bias that only the first rank has is added once, like one that all have.
            if masks.all() or not masks.any() or (masks[0].all() and not masks[1:].any() and "bias" in name):
                continue
            assert masks.any(0).all(), f"no rank holds a part of {name}"
            if self.block_of(name):
                blocks.setdefault(self.block_of(name), {})[name] = masks
            else:  # an embedding or a head: each row on one rank
                assert (masks.sum(0) == 1).all(), name
                assert (masks == masks.view(len(ranks), len(numbers), -1)[..., :1].view(-1, len(numbers), *[1] * (numbers.ndim - 1))).all(), name
        if blocks and self.calls is None:
            self.record_calls()
        right, wrong = [], []
        for block, masks in blocks.items():
            expected = self.calls[block].result
            error = (self.sum_over_ranks(block, masks) - expected).norm() / expected.norm()
            (right if error < 1e-3 else wrong).append(block)
        return right, wrong
