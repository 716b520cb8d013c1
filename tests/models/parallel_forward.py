"""Runs a transformers model as tensor-parallel ranks would, on the values that fst gives them.

Nothing here knows a rule. A rank runs each block of the model with its own values, and with noise in place
of all others. The ranks' results add up to the whole block's only if each of them holds everything that its
heads, channels and experts need.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from numbered import held_numbers, save_numbered, stored_tensors
from tiny_models import sample_input

# The layers that end a block, and whose results the ranks add up.
SUMMED = re.compile(r"(^|\.)(o_proj|o_b_proj|out_proj|down_proj|c_proj|dense|fc2|w2|wo)(\.weight|_bias)?$")
SPREAD = 0.15


@dataclass
class Call:
    arguments: tuple
    keywords: dict
    result: torch.Tensor


def first_tensor(result):
    return result if isinstance(result, torch.Tensor) else result[0]


def block_of(tensor):
    """The module of a numbered layer that a tensor lies in, or None."""
    found = re.match(r".*?\.\d+\.[^.]+(?=\.)", tensor)
    return found and found[0]


def mean_square(values):
    return values.pow(2).mean(-1, keepdim=True)


def assert_rows_dealt_out(name, masks):
    rows = masks.reshape(*masks.shape[:2], -1)
    assert (rows.all(-1) == rows.any(-1)).all(), f"a row of {name} is cut"
    assert (rows.all(-1).sum(0) == 1).all(), f"a row of {name} is on several ranks"


class ParallelForward:
    """Judges the ways of sharing out one model, which `folder` then holds in serial numbers.

    `joint_norms` are the endings of the norms that span all heads, and whose mean square the ranks exchange.
    """

    def __init__(self, model, folder, joint_norms=(), **save_options):
        self.model = model
        self.tensors = stored_tensors(model)
        self.numbers = save_numbered(model, folder, **save_options)
        self.joint_norms = {name for name, _ in model.named_modules() if name.endswith(joint_norms)}
        self.calls = {}

    def record_calls(self):
        torch.manual_seed(0)
        for name, parameter in self.model.named_parameters():
            parameter.normal_(mean=parameter.ndim == 1 and "norm" in name, std=SPREAD)

        def recorder(name):
            def record(_, arguments, keywords, result):
                self.calls.setdefault(name, Call(arguments, keywords, first_tensor(result).clone()))

            return record

        with ExitStack() as hooks:
            for name in {block_of(name) for name in self.tensors} - {None} | self.joint_norms:
                module = self.model.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(recorder(name), with_kwargs=True))
            self.model(**sample_input(self.model))

    def run(self, block, replacements):
        def exchange(norm):
            joint = mean_square(self.calls[norm].arguments[0])
            return lambda _, arguments, result: result * (mean_square(arguments[0]) / joint).sqrt()

        call = self.calls[block]
        own = {name.removeprefix(block + "."): tensor for name, tensor in replacements.items()}
        with ExitStack() as hooks:
            for norm in self.joint_norms:
                hooks.enter_context(self.model.get_submodule(norm).register_forward_hook(exchange(norm)))
            module = self.model.get_submodule(block)
            return first_tensor(torch.func.functional_call(module, own, call.arguments, call.keywords))

    def sum_over_ranks(self, block, masks, tp):
        """What no summed layer adds, such as its bias, counts once."""
        summed = {name for name in masks if SUMMED.search(name)}
        rest = self.run(block, {name: torch.zeros_like(self.tensors[name]) for name in summed})
        total = rest.clone()
        for rank in range(tp):
            own = {}
            for name, held in masks.items():
                noise = torch.randn_like(self.tensors[name]) * (0 if name in summed else SPREAD)
                own[name] = torch.where(held[rank], self.tensors[name], noise)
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
            if masks.all() or (name.endswith("bias") and masks[0].all() and not masks[1:].any()):
                continue
            assert masks.any(0).all(), f"no rank holds a part of {name}"
            if block_of(name):
                blocks.setdefault(block_of(name), {})[name] = masks
            else:  # an embedding or a head
                assert_rows_dealt_out(name, masks)
        if blocks and not self.calls:
            self.record_calls()
        right, wrong = [], []
        for block, masks in blocks.items():
            expected = self.calls[block].result
            error = (self.sum_over_ranks(block, masks, len(ranks)) - expected).norm() / expected.norm()
            (right if error < 1e-3 else wrong).append(block)
        return right, wrong
