"""Reading folders of model-rank-R-part-P.safetensors, written here byte by byte."""

import pytest
from checkpoints import INDEX, assert_mentions, load, weights, write_json
from harness import crc, summary, write_safetensors


def write_part(folder, rank, part, tp=None, **changes):
    """With `tp`, as --save writes it; without, as vLLM does. A change to None drops a key."""
    tensors = weights(f"w{part}", seed=rank)
    stamp = {
        "version": 1,
        "tp": tp,
        "rank": rank,
        "part": part,
        "parts": 2,
        "set": "5e",
        "rank_digest": f"d{rank}",
    }
    stamp |= {f"crc32.{name}": crc(tensor[2]) for name, tensor in tensors.items()} | changes
    metadata = {f"fst.{key}": str(value) for key, value in stamp.items() if value is not None}
    return write_safetensors(folder / f"model-rank-{rank}-part-{part}.safetensors", tensors, tp and metadata)


def write_ranks(folder, ranks, tp=None):
    return {(rank, part): write_part(folder, rank, part, tp) for rank in ranks for part in range(2)}


def expected(*ranks):
    return {rank: summary(weights("w0", "w1", seed=rank)) for rank in ranks}


@pytest.mark.parametrize("tp", [11, None], ids=["fst", "vllm"])
def test_each_rank_gets_its_own_files(fst, tmp_path, tp):
    files = write_ranks(tmp_path, range(11), tp)
    write_json(tmp_path / INDEX, {"weight_map": {"w0": "the-original.safetensors"}})
    assert fst.tensors(tmp_path) == expected(*range(11))
    assert fst.tensors(*sorted(files.values())) == expected(*range(11))
    assert fst.tensors(tmp_path, "--rank", 10) == expected(10)
    assert load(fst, files[3, 1])[0] == summary(weights("w1", seed=3))
    assert "no rank 11" in fst.error(2, tmp_path, "--rank", 11)


@pytest.mark.parametrize("tp", [4, None], ids=["fst", "vllm"])
def test_a_node_may_hold_only_its_rank(fst, tmp_path, tp):
    write_ranks(tmp_path, [2], tp)
    assert fst.tensors(tmp_path, "--tp", 4, "--rank", 2) == expected(2)
    launched = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}
    assert fst.tensors(tmp_path, *([] if tp else ["--tp", 4]), env=launched) == expected(2)
    assert "all of rank 1" in fst.error(3, tmp_path, "--tp", 4, "--rank", 1)
    assert_mentions(fst.error(3, tmp_path), "all of rank 0", "all of rank 1", "--rank")


def test_everything_missing_is_listed_at_once(fst, tmp_path):
    files = write_ranks(tmp_path, [0, 2], tp=4)
    files[0, 1].unlink()
    files[2, 0].unlink()
    assert_mentions(
        fst.error(3, tmp_path), files[0, 1].name, files[2, 0].name, "all of rank 1", "all of rank 3"
    )


def test_missing_parts_of_vllms_ranks(fst, tmp_path):
    files = write_ranks(tmp_path, [0, 1, 2])
    files[0, 1].unlink()
    files[1, 0].unlink()
    assert_mentions(fst.error(3, tmp_path), files[0, 1].name, files[1, 0].name)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"set": "77"}, "different saves"),
        ({"rank_digest": "77"}, "different saves"),
        ({"tp": None}, "different saves"),
        ({"version": 2}, "Upgrade fst"),
        ({"parts": 1}, "'1' for fst.part"),
        ({"set": None}, "no fst.set"),
        ({"crc32.w1": None}, "'w1' has no valid stored checksum"),
        ({"crc32.w1": "12345"}, "'w1' has no valid stored checksum"),
    ],
    ids=range(8),
)
def test_a_part_that_does_not_belong(fst, tmp_path, changes, cause):
    write_ranks(tmp_path, [0, 1], tp=2)
    stranger = write_part(tmp_path, 1, 1, **({"tp": 2} | changes))
    assert_mentions(fst.error(3, tmp_path), stranger, cause)


def test_one_rank_notices_a_mixture_but_not_the_damage_of_others(fst, tmp_path):
    write_ranks(tmp_path, [1], tp=2)
    other = write_part(tmp_path, 0, 0, tp=2, set="77")
    assert "different saves" in fst.error(3, tmp_path, "--rank", 1)
    other.write_bytes(b"damaged")
    assert fst.tensors(tmp_path, "--rank", 1) == expected(1)


def test_a_renamed_file(fst, tmp_path):
    files = write_ranks(tmp_path, [0, 1], tp=2)
    files[1, 0].write_bytes(files[0, 0].read_bytes())
    assert "saved as part 0 of rank 0" in fst.error(3, tmp_path)


def test_stored_checksums_are_checked_in_a_folder_and_a_single_file(fst, tmp_path):
    write_ranks(tmp_path, [0], tp=1)
    wrong = write_part(tmp_path, 0, 1, tp=1, **{"crc32.w1": "0badc0de"})
    for path in [tmp_path, wrong]:
        assert_mentions(fst.error(4, path), "'w1'", "0badc0de")


def write_stages(folder):
    """As vLLM saves two ranks of two stages. A stage has its own tensors, and its own number of parts."""
    files = {}
    for stage, rank, part in [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 1, 0)]:
        path = folder / f"model-pp-{stage}-tp-{rank}-part-{part}.safetensors"
        files[stage, rank, part] = write_safetensors(path, weights(f"w{part}", seed=2 * stage + rank))
    return files


def test_pipeline_stages_are_ranks_in_vllms_order(fst, tmp_path):
    files = write_stages(tmp_path)
    write_json(tmp_path / INDEX, {"weight_map": {"w0": "the-original.safetensors"}})
    everything = expected(0, 1) | {rank: summary(weights("w0", seed=rank)) for rank in (2, 3)}
    assert fst.tensors(tmp_path) == fst.tensors(*files.values()) == everything
    assert fst.tensors(tmp_path, "--rank", 3) == {3: everything[3]}
    assert load(fst, files[0, 1, 0], files[0, 1, 1])[0] == everything[1]
    assert "2 pipeline stages with 2 ranks each" in load(fst, tmp_path, "--rank", 0)[1]


def test_missing_files_of_pipeline_stages(fst, tmp_path):
    files = write_stages(tmp_path)
    files[0, 1, 1].unlink()
    files[1, 1, 0].unlink()
    assert_mentions(fst.error(3, tmp_path), files[0, 1, 1].name, "all of rank 3 (model-pp-1-tp-1-part-*.")


def test_pipeline_stages_do_not_mix_with_plain_ranks(fst, tmp_path):
    write_stages(tmp_path)
    (other := tmp_path / "other").mkdir()
    assert "of a pipeline" in fst.error(2, write_part(other, 0, 0), "--save", tmp_path, "--force")
    write_part(tmp_path, 0, 0)
    assert "different saves" in fst.error(3, tmp_path)
