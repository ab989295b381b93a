import json
import os

import pytest
import torch
from support.files import differences, module_for, noise, replace_with_older, weights, write, write_shards

from warmload import CheckpointError, WarmCache, load_file, load_into
from warmload.formats.shards import find_model
from warmload.system.identity import SHARD_STRIDE
from warmload.transfer import pacing, sources

SMALL = {"a": noise(3, 5), "b": noise(7, dtype=torch.int64), "c": noise(0), "d": noise(dtype=torch.float32)}


@pytest.fixture
def index(tmp_path):
    return write_shards(tmp_path / "model", SMALL, count=2)


def remap(index, **changes):
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | changes}))


@pytest.mark.parametrize("by_folder", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_an_index_or_its_folder_loads_like_one_file(tmp_path, by_folder, dtype):
    index = write_shards(tmp_path, tensors := weights() | SMALL, count=4)
    assert differences(load_file(tmp_path if by_folder else index, dtype=dtype), tensors, dtype) == []


def test_only_the_shards_that_the_module_needs_are_read_and_in_order(tmp_path, reads):
    index = write_shards(tmp_path, tensors := weights())
    wanted = {name: tensors[name] for name in ("w5", "w0")}
    report = load_into(module := module_for(wanted), index)
    assert differences(module, wanted) == []
    assert report.bytes_read == report.bytes_loaded
    assert list(dict.fromkeys(reads)) == ["model-00001-of-00003.safetensors", "model-00003-of-00003.safetensors"]


def test_one_pace_serves_all_the_shards_and_few_stay_open(tmp_path, monkeypatch):
    def opened(*args, **kwargs):
        handles.append(handle := open_for_reading(*args, **kwargs))
        most_open.append(sum(not each.closed for each in handles))
        return handle

    index = write_shards(tmp_path, tensors := weights(count=120, shape=(64, 64)), count=120)
    handles, most_open, pacers, open_for_reading, pacer = [], [], [], sources.open_for_reading, sources.Pacer
    monkeypatch.setattr(sources, "open_for_reading", opened)
    monkeypatch.setattr(sources, "Pacer", lambda *args, **kwargs: pacers.append(1) or pacer(*args, **kwargs))
    assert differences(load_file(index), tensors) == []
    assert len(pacers) == 1
    assert max(most_open) < 30
    assert all(handle.closed for handle in handles)


def test_the_trial_of_overlapping_reads_reaches_across_small_shards(tmp_path, monkeypatch):
    model, places = find_model(write_shards(tmp_path, weights(count=8), count=8)), []
    monkeypatch.setattr(pacing, "_time_one_byte", lambda place: places.append(place) or 1)
    assert pacing.FileProbes(model, 8 * SHARD_STRIDE).overlap_gain() == 5
    assert all(offset < path.stat().st_size for path, offset in places)
    assert len(set(places)) == 6


def test_the_cache_keeps_the_whole_and_notices_one_changed_shard(index):
    cache, module = WarmCache(10**6), module_for(SMALL)
    assert [load_into(module, path, cache=cache).source for path in (index, index.parent)] == ["disk", "ram"]
    changed = {"a": noise(3, 5, seed=1), "b": SMALL["b"]}
    replace_with_older(index.with_name("model-00001-of-00002.safetensors"), changed)
    assert load_into(module, index, cache=cache).source == "disk"
    assert differences(module, SMALL | changed) == []


def test_a_hub_caches_links_are_followed(tmp_path, index):
    snapshot = tmp_path / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(sorted(index.parent.iterdir())):
        blob = path.rename(index.parent / f"blob{number}")
        try:
            (snapshot / path.name).symlink_to(os.path.relpath(blob, snapshot))
        except OSError:
            pytest.skip("this system allows no links")
    if not any(snapshot.iterdir()):
        pytest.skip("this system only pretends to make links")
    assert differences(load_file(snapshot), SMALL) == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_a_windows_editor_reads_like_a_clean_one(index, encoding):
    index.write_bytes(index.read_text().replace("\n", "\r\n").encode(encoding))
    assert differences(load_file(index), SMALL) == []


def test_a_missing_shard_is_named(index):
    index.with_name("model-00002-of-00002.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"lacks 1 of its 2 shards: model-00002-of-00002\.safetensors"):
        load_file(index)


def test_a_truncated_shard_is_named_before_the_module_is_touched(index):
    shard = index.with_name("model-00002-of-00002.safetensors")
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(CheckpointError, match=r"model-00002-of-00002\.safetensors is truncated"):
        load_into(module := module_for(SMALL), index)
    assert not module.a.any()


@pytest.mark.parametrize(
    "shard",
    [
        "../x.safetensors",
        "a/../../x.safetensors",
        "..\\x.safetensors",
        "/x",
        "C:x",
        "C:\\x",
        "\\\\server\\x",
        "",
        "a\0",
    ],
)
def test_an_index_may_not_name_a_file_outside_its_folder(index, shard):
    write(index.parent.parent / "x.safetensors", {"a": SMALL["a"]})
    remap(index, a=shard)
    with pytest.raises(CheckpointError, match="outside its folder"):
        load_file(index)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "is empty"),
        (b"<html>", "web page"),
        (b'{"weight_map": {\n"a": ', r"not valid JSON \(line 2\)"),
        (b"[" * 100_000, "nested more than 32 deep"),
        (b"[]", "no weight_map"),
        (b'{"weight_map": {}}', "no weight_map"),
        (b'{"weight_map": {"a": 1}}', "no weight_map"),
    ],
    ids=range(7),
)
def test_a_bad_index_is_explained(index, text, cause):
    index.write_bytes(text)
    with pytest.raises(CheckpointError, match=cause):
        load_file(index)


def test_an_index_and_shards_of_different_versions_are_refused(index):
    remap(index, a="model-00002-of-00002.safetensors")
    with pytest.raises(CheckpointError, match=r"model-00002-of-00002\.safetensors lacks 'a'"):
        load_file(index)


def test_the_index_decides_between_two_shards_and_an_unlisted_tensor_is_kept(index):
    second = index.with_name("model-00002-of-00002.safetensors")
    write(second, {"a": noise(9), "c": SMALL["c"], "d": SMALL["d"], "extra": noise(2)})
    assert differences(load_file(index), SMALL | {"extra": noise(2)}) == []


def test_a_folder_must_say_which_model_is_meant(tmp_path):
    with pytest.raises(CheckpointError, match="no safetensors file or index"):
        load_file(tmp_path)
    write(tmp_path / "a.safetensors", SMALL)
    assert differences(load_file(tmp_path), SMALL) == []
    write(tmp_path / "b.safetensors", SMALL)
    with pytest.raises(CheckpointError, match=r"several models: a\.safetensors, b\.safetensors"):
        load_file(tmp_path)
    write_shards(tmp_path, SMALL).unlink()
    with pytest.raises(CheckpointError, match=r"shards, but not their \.safetensors\.index\.json"):
        load_file(tmp_path)


@pytest.mark.parametrize(
    ("stem", "whole"), [("model", "model"), ("model", "diffusion_pytorch_model"), ("model", "newer"), ("old", "newer")]
)
def test_a_whole_model_beside_shards_is_ambiguous(tmp_path, stem, whole):
    index = write_shards(tmp_path, SMALL, stem=stem)
    write(tmp_path / f"{whole}.safetensors", newer := {"a": noise(3, seed=9)})
    with pytest.raises(CheckpointError, match="several models") as refusal:
        load_file(tmp_path)
    assert {index.name, f"{whole}.safetensors"} <= set(str(refusal.value).replace(". ", " ").replace(",", "").split())
    assert differences(load_file(tmp_path / f"{whole}.safetensors"), newer) == []


def test_a_variant_or_an_index_without_shards_is_no_second_model(tmp_path):
    write_shards(tmp_path, SMALL)
    (variant := tmp_path / "model.fp16.safetensors").write_bytes(b"")
    assert differences(load_file(tmp_path), SMALL) == []
    for path in (variant, *tmp_path.glob("*-of-*")):
        path.unlink()
    write(tmp_path / "model.safetensors", newer := {"a": noise(3, seed=9)})
    assert differences(load_file(tmp_path), newer) == []
