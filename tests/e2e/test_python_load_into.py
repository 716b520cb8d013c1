"""load_into against load_state_dict."""

import gc

import pytest
from harness import DEVICE

pytest.importorskip("fstload", exc_type=ModuleNotFoundError)

import safetensors.torch
import torch
from torch import nn

import fstload.torch
from fstload.torch import load_into

TORCH_DEVICE = torch.device(DEVICE.replace("rocm", "cuda"))


@pytest.fixture
def save(tmp_path):
    def write(state):
        path = tmp_path / "saved.safetensors"
        safetensors.torch.save_file(
            {name: t.detach().cpu().contiguous().clone() for name, t in state.items()}, path
        )
        return path

    return write


def values(module):
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    return {name: (t.dtype, t.device, t.stride(), t.tolist()) for name, t in tensors}


def plain():
    model = nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 6), nn.Conv2d(2, 3, 2), nn.Linear(4, 9, bias=False)
    )
    model.register_buffer("steps", torch.randint(1000, ()))
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    return model.to(TORCH_DEVICE, memory_format=torch.channels_last)


def tied():
    model = plain()
    model[3].weight = model[0].weight
    return model


def of_many_types():
    model = plain()
    model[0].bfloat16(), model[1].double(), model[2].half()
    model.steps = model.steps.to(torch.complex128)
    return model


def on_two_devices():
    model = plain()
    model[1].cpu()
    return model


class Doubling(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = state[prefix + "weight"] * 2
        super()._load_from_state_dict(state, prefix, *rest)


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return torch.rand(2)

    def set_extra_state(self, state):
        self.register_buffer("extra", state, persistent=False)


def rename_bias(module, state, prefix, *_):
    state[prefix + "bias"] = state.pop(prefix + "old_bias") + 1


def with_child(make):
    return lambda: plain().append(make().to(TORCH_DEVICE))


def with_hook(register, hook, at=""):
    def make():
        model = plain()
        getattr(model.get_submodule(at), register)(hook)
        return model

    return make


def tied_to_a_hooked_module():
    model = with_child(lambda: Doubling(4, 9))()
    model[4].weight = model[0].weight
    return model.append(tied()[1]).append(model[0])


def overlapping():
    model = tied()
    model.register_buffer("part", model[1].weight.data[2:4])
    model[1].register_buffer("column", model[1].weight.data[:, 1])
    model[2].transposed = nn.Parameter(model[0].weight.data.t())
    return model


def negate_bias(module, keys):
    module.bias.data.neg_()


def hand_out_copies(module, state, prefix, metadata):
    state.update({name: tensor.clone() for name, tensor in state.items()})


def with_old_bias(state):
    return {name.replace("1.bias", "1.old_bias"): tensor for name, tensor in state.items()}


def differing(state):
    return {name: tensor + i for i, (name, tensor) in enumerate(state.items())}


# The model, and what is done to its state dict before that is saved.
CASES = {
    "plain": (plain, dict),
    "tied, with both names": (tied, differing),
    "overlapping": (overlapping, differing),
    "overlapping, with hooks": (lambda: overlapping().append(nn.BatchNorm1d(3)), differing),
    "cast": (of_many_types, lambda _: plain().state_dict()),
    "two devices": (on_two_devices, dict),
    "a scalar saved as a vector": (plain, lambda state: state | {"steps": torch.tensor([5])}),
    "batch norm": (with_child(lambda: nn.BatchNorm1d(3)), differing),
    "parametrized": (with_child(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))), dict),
    "own loading": (with_child(lambda: Doubling(3, 3)), dict),
    "extra state": (with_child(lambda: WithExtraState(3, 3)), dict),
    "lazy": (
        with_child(lambda: nn.LazyLinear(2)),
        lambda _: with_child(lambda: nn.Linear(3, 2))().state_dict(),
    ),
    "pre-hook": (with_hook("register_load_state_dict_pre_hook", rename_bias, "1"), with_old_bias),
    "post-hook": (with_hook("register_load_state_dict_post_hook", negate_bias, "1"), dict),
    "saving hook": (with_hook("register_state_dict_post_hook", hand_out_copies), dict),
    "tied to a hooked module": (tied_to_a_hooked_module, differing),
}


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("options", [{}, {"check_finite": True}], ids=["transfer", "plan"])
@pytest.mark.parametrize("case", CASES)
def test_a_module_ends_as_load_state_dict_leaves_it(save, case, options, complete):
    make, edit = CASES[case]
    torch.manual_seed(0)
    state = edit(make().state_dict())
    if not complete:
        state = {name: t for name, t in state.items() if name != "2.bias"} | {"1.surplus": torch.ones(2)}
    path = save(state)
    ours, theirs = ((torch.manual_seed(1), make())[1] for _ in range(2))
    addresses = [parameter.data_ptr() for parameter in ours[:4].parameters()]
    keys = load_into(ours, path, strict=complete, **options)
    assert keys == tuple(theirs.load_state_dict(safetensors.torch.load_file(path), strict=False))
    assert keys == (([], []) if complete else (["2.bias"], ["1.surplus"]))
    assert values(ours) == values(theirs)
    assert addresses == [parameter.data_ptr() for parameter in ours[:4].parameters()]
    if not complete:
        surplus = "" if case in ("pre-hook", "post-hook") else '(.|\n)*Unexpected key.*"1.surplus"'
        with pytest.raises(RuntimeError, match='Missing key.*"2.bias"' + surplus):
            load_into(ours, path, **options)


@pytest.mark.parametrize("dropped", ["0.weight", "3.weight"])
@pytest.mark.parametrize("as_dict", [False, True])
def test_either_name_of_a_tied_weight_is_enough(save, dropped, as_dict):
    original, model = tied(), tied()
    path = save({name: t for name, t in original.state_dict().items() if name != dropped})
    assert load_into(model.state_dict() if as_dict else model, path) == ([], [])
    assert values(model) == values(original)
    assert load_into(plain(), path, strict=False).missing_keys == [dropped]


@pytest.mark.parametrize(
    ("change", "strict", "message"),
    [
        ({"1.weight": torch.zeros(4, 6)}, False, r"size mismatch for 1.weight.*\[4, 6\].*\[6, 4\]"),
        ({"cache": torch.zeros(3)}, True, 'Unexpected key.*"cache"'),
    ],
)
@pytest.mark.parametrize("make", [plain, with_child(lambda: nn.BatchNorm1d(3))], ids=["plain", "hooked"])
def test_a_checkpoint_that_does_not_fit_changes_nothing(save, make, change, strict, message):
    path, model = save(make().state_dict() | change), make()
    before = values(model)
    with pytest.raises(fstload.StateDictError, match=message):
        load_into(model, path, strict=strict)
    assert values(model) == before


def test_names_within_a_hooked_module_are_judged_after_loading(save):
    model = with_child(lambda: nn.BatchNorm1d(3))()
    with pytest.raises(fstload.StateDictError, match=r'Unexpected key.*"4.surplus"'):
        load_into(model, save(model.state_dict() | {"4.surplus": torch.ones(2)}))


def test_an_error_names_paths_that_came_from_an_iterator(save):
    with pytest.raises(fstload.StateDictError, match=r"from .*saved\.safetensors:"):
        load_into(plain(), iter([save({"other": torch.ones(1)})]))


@pytest.mark.parametrize("enabled", [False, True])
def test_the_garbage_collector_is_left_as_it_was(save, tmp_path, enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        load_into(plain(), save(plain().state_dict()))
        with pytest.raises(fstload.CheckpointError):
            load_into(plain(), tmp_path / "absent")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_many_tensors_may_overlap_across_the_early_start(save):
    def make():
        model = nn.ParameterList(torch.zeros(3) for _ in range(1500)).to(TORCH_DEVICE)
        memory = torch.zeros(7, device=TORCH_DEVICE)
        for at, offset in {0: 0, 1: 0, 100: 2, 101: 4, 1400: 0}.items():
            model[at] = nn.Parameter(memory[offset : offset + 3])
        model.norm = nn.BatchNorm1d(2)
        return model

    ours, theirs = make(), make()
    state = differing(ours.state_dict())
    assert load_into(ours, save(state)) == tuple(theirs.load_state_dict(state))
    assert values(ours) == values(theirs)


@pytest.mark.parametrize("tie", [None, 1, 100, -1])
def test_a_model_of_many_tensors_is_filled_whole(save, tie):
    ours, theirs = (nn.ParameterList(torch.zeros(3) for _ in range(1500)).to(TORCH_DEVICE) for _ in range(2))
    if tie:
        ours[tie], theirs[tie] = ours[0], theirs[0]
    state = {str(i): torch.arange(3.0) + i for i in range(1500)}
    for change in ({"surplus": torch.ones(2)}, {"2": torch.ones(2)}):
        with pytest.raises(fstload.StateDictError):
            load_into(ours, save(state | change))
        assert values(ours) == values(theirs)
    with pytest.raises(fstload.StateDictError, match="1499"):
        load_into(ours, save(state | {"1499": torch.ones(2)}))
    assert all(ours[i].tolist() in ([0, 0, 0], state[str(i)].tolist()) for i in range(2, 1499) if i != tie)
    assert load_into(ours, save(state)) == tuple(theirs.load_state_dict(state))
    assert values(ours) == values(theirs)


def test_a_model_without_memory_is_refused(save):
    with pytest.raises(fstload.UsageError, match="to_empty"):
        load_into(plain().to("meta"), save(plain().state_dict()))
    model = plain()
    model[1].weight.untyped_storage().resize_(16)
    with pytest.raises(fstload.UsageError, match="shrunk"):
        load_into(model, save(plain().state_dict()))


def test_autograd_notices_the_new_values(save):
    model = plain()
    loss = model[1].weight.square().sum()
    load_into(model, save(plain().state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "options",
    [{"tp": 2, "rank": 1}, {"tp": 2, "rank": 0, "layout": "vllm", "dtype": "f32"}, {"quantize": "int8"}],
)
def test_options_shape_what_is_filled(model, options):
    expected = fstload.torch.load(model, DEVICE, **options)
    for names in (list(expected), list(expected)[1::2], [name for name in expected if "scale" in name]):
        state = {name: torch.zeros_like(expected[name]) for name in names}
        keys = load_into(state, model, strict=False, **options)
        assert keys == ([], [name for name in expected if name not in state])
        assert all(torch.equal(tensor, expected[name]) for name, tensor in state.items())
