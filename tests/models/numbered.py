"""Checkpoints in which every value is its own serial number.

A rank's tensors then say which of a model's values it holds, whatever names and shapes a program gives them.
"""

import warnings

import torch

import fstload

LARGEST_EXACT_FLOAT = 2**24


def stored_tensors(model):
    """By name, with a tied weight once."""
    unique = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point():
            unique.setdefault(id(tensor), (name, tensor.data))
    return dict(unique.values())


def save_numbered(model, folder, **options):
    """Gives each tensor's serial numbers. They start at 1, since padding is 0."""
    tensors = stored_tensors(model)
    values = {name: tensor.clone() for name, tensor in tensors.items()}
    numbers, count = {}, 1
    for name, tensor in tensors.items():
        numbers[name] = torch.arange(count, count + tensor.numel()).view(tensor.shape)
        tensor.copy_(numbers[name])
        count += tensor.numel()
    assert count < LARGEST_EXACT_FLOAT
    model.save_pretrained(folder, **options)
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
    """Gives each rank's tensors by name, and the codes of the report's diagnostics."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fstload.LoadWarning)
        loaded = fstload.load(folder, device="cpu", tp=tp, **options)
    whole = fstload.load(folder, device="cpu")
    ranks = [{name: torch.from_dlpack(each) for name, each in rank.items()} for rank in loaded.ranks.values()]
    for rank in ranks:
        for name, piece in rank.items():
            assert_in_order(name, piece, torch.from_dlpack(whole[name]))
    return ranks, {diagnostic["code"] for diagnostic in loaded.report["diagnostics"]}
