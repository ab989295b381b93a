import errno
import hashlib
import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors
import safetensors.torch
import torch
from support.files import FLOATS, differences, module_for, noise, replace_with_older, weights, write, write_shards
from support.processes import kill_when_it_hangs
from support.waiting import wait_until

from warmload import CheckpointError, Staging, WarmCache, load_file, load_into
from warmload.loader import run, stage_job
from warmload.loader.hashing import HashJob
from warmload.loader.load import Load
from warmload.loader.plan import Origin
from warmload.manager import settings
from warmload.manager.settings import parse_staging
from warmload.store.layout import can_serve
from warmload.store.staged import draft, folder
from warmload.store.staged.checksums import MODULUS, word_sum
from warmload.store.staged.copy import read_copy
from warmload.store.staged.draft import Draft
from warmload.system import stalls
from warmload.system.identity import FileIdentity
from warmload.timing.recorder import Recorder

pytestmark = pytest.mark.usefixtures("slow_drive")

TENSORS = weights(dtype=torch.float32, count=4, shape=(601, 1023)) | {"steps": noise(3, dtype=torch.int64)}
UNUSED = {"ema": noise(700, 1024, dtype=torch.float32)}
HALF_BYTES = 4 * 601 * 1023 * 2 + 24


@pytest.fixture
def path(tmp_path):
    return write(tmp_path / "a.safetensors", UNUSED | TENSORS, misalign=1, metadata={"title": "é"})


@pytest.fixture
def fast(tmp_path):
    return tmp_path / "fast"


def load(path, fast, dtype=torch.float16, tensors=TENSORS, limit=10**9, cache=None):
    """Each with a Staging of its own, as after a restart."""
    staging, module = Staging(fast, limit), module_for(tensors, dtype)
    report = load_into(module, path, staging=staging, cache=cache)
    assert staging.wait(60)
    assert differences(module, tensors, dtype) == []
    return SimpleNamespace(**vars(report), problem=staging.problem)


def copies(fast):
    return sorted(fast.glob("*.safetensors"))


def leftovers(fast):
    return [path.name for path in fast.iterdir() if path.suffix != ".safetensors" and path.name != "warmload.lock"]


def test_the_copy_has_only_what_was_loaded_and_the_sources_true_hash(path, fast, reads):
    before = path.read_bytes()
    assert load(path, fast).source == "disk"
    assert len(reads) == 4  # Those of the load alone.
    (copy,) = copies(fast)
    assert differences(safetensors.torch.load_file(copy), TENSORS, torch.float16) == []
    metadata = safetensors.safe_open(copy, "pt").metadata()
    assert (metadata["warmload.staged"], metadata["warmload.sha256"]) == ("2", hashlib.sha256(before).hexdigest())
    assert json.loads(metadata["warmload.source"])["path"] == str(path)
    assert (path.read_bytes(), leftovers(fast)) == (before, [])


def test_a_later_load_does_not_open_the_original(path, fast, monkeypatch):
    load(path, fast)
    monkeypatch.delattr("warmload.formats.weight_file.WeightFile.read")
    monkeypatch.delitem(run._STEPS, Origin.FILE)
    report = load(path, fast)
    assert (report.source, report.bytes_read) == ("staged", HALF_BYTES)
    assert load(path, fast, tensors={"w2": TENSORS["w2"]}).source == "staged"


def test_the_ram_cache_is_filled_from_the_copy(path, fast):
    load(path, fast)
    cache = WarmCache(10**8)
    assert [load(path, fast, cache=cache).source for _ in range(2)] == ["staged", "ram"]


def test_load_file_and_shards_are_staged_too(tmp_path, fast):
    index, staging = write_shards(tmp_path / "model", TENSORS), Staging(fast, 10**9)
    load_file(index, dtype="fp16", staging=staging)
    assert staging.wait(60)
    assert load(index, fast).source == "staged"
    replace_with_older(index.with_name("model-00003-of-00003.safetensors"), steps := {"steps": TENSORS["steps"] + 1})
    assert load(index, fast, tensors=TENSORS | steps).source == "disk"


def unpack(path, fast, reader, name="w0", dtype=torch.float16, host_name="A1111"):
    staging, tensors = Staging(fast, 10**9, host_name=host_name), {name: torch.empty(601, 1023, dtype=dtype)}
    Load(FileIdentity.of(path), recorder := Recorder(""), unpacker=reader, staging=staging).fill(tensors)
    assert staging.wait(60)
    assert differences(tensors, {name: TENSORS["w0"]}, dtype) == []
    return recorder.source


def test_a_pickle_is_unpacked_once_by_each_web_ui(path, fast):
    path = path.rename(path.with_suffix(".ckpt"))
    assert unpack(path, fast, TENSORS.copy) == "disk"
    assert unpack(path, fast, lambda: {"renamed": TENSORS["w0"]}, "renamed", host_name="Forge") == "disk"
    assert unpack(path, fast, pytest.fail) == unpack(path, fast, pytest.fail, "renamed", host_name="Forge") == "staged"


def test_a_pickles_copy_goes_when_its_reader_has_changed(path, fast):
    unpack(path, fast, TENSORS.copy)
    with pytest.raises(CheckpointError, match=r"now unpacks a\.safetensors differently"):
        unpack(path, fast, lambda: {"renamed": TENSORS["w0"]}, dtype=torch.float32)
    assert not copies(fast)


@pytest.mark.parametrize(("usual_names", "dtype"), [(TENSORS, torch.float16), (["w0", "other"], torch.float32)])
def test_reading_ahead_stages_in_the_precision_of_the_last_such_model(path, fast, usual_names, dtype):
    staging, cache = Staging(fast, 10**9), WarmCache(10**8)
    ahead = Load(FileIdentity.of(path), Recorder(""), cache, staging=staging)
    ahead.prefetch(TENSORS, usual=dict.fromkeys(usual_names, torch.float16))
    assert staging.wait(60)
    assert differences(safetensors.torch.load_file(*copies(fast)), TENSORS, dtype) == []
    assert load(path, fast, cache=cache).source == "ram"


def test_a_copy_of_one_part_does_not_cut_a_preload_short(path, fast):
    load(path, fast, tensors={"w0": TENSORS["w0"]})
    staging, cache = Staging(fast, 10**9), WarmCache(10**8)
    Load(FileIdentity.of(path), Recorder(""), cache, staging=staging).prefetch(TENSORS, usual={})
    assert staging.wait(60)
    assert load(path, fast, cache=cache).source == "ram"


def test_a_load_takes_over_from_a_cancelled_one_that_is_still_writing(path, fast, monkeypatch):
    is_writing, may_write, write_all = threading.Event(), threading.Event(), draft.write_all
    monkeypatch.setattr(draft, "write_all", lambda *args: is_writing.set() or (may_write.wait(60) and write_all(*args)))
    load_file(path, staging=(staging := Staging(fast, 10**9)))
    assert is_writing.wait(60)
    staging.cancel()
    load_file(path, staging=staging)
    may_write.set()
    assert staging.wait(60)
    assert load(path, fast).source == "staged"


def test_a_sound_file_under_a_copys_name_is_left_alone(path, fast):
    fast.mkdir()
    before = write(theirs := Staging(fast, 0).folder.path_for(path), UNUSED).read_bytes()
    assert "is in the way" in load(path, fast).problem
    assert theirs.read_bytes() == before


def test_another_users_copy_stops_nothing(tmp_path, path, fast, monkeypatch):
    def version_of(copy, original=folder.version_of):
        if copy == theirs:
            raise PermissionError(errno.EACCES, "Permission denied")
        return original(copy)

    load(shutil.copy(path, tmp_path / "b.safetensors"), fast)
    (theirs,) = copies(fast)
    monkeypatch.setattr(folder, "version_of", version_of)
    assert [load(path, fast).source for _ in range(2)] == ["disk", "staged"]


def test_a_changed_source_makes_it_stale(path, fast):
    load(path, fast)
    other = {name: tensor + 1 for name, tensor in TENSORS.items()}
    replace_with_older(path, UNUSED | other)
    assert [load(path, fast, tensors=other).source for _ in range(2)] == ["disk", "staged"]
    assert len(copies(fast)) == 1


def test_a_need_for_another_precision_or_more_tensors_gives_a_copy_that_serves_both(path, fast):
    load(path, fast)
    assert [load(path, fast, dtype).source for dtype in (torch.bfloat16, *FLOATS)] == ["disk", *["staged"] * 3]
    assert [load(path, fast, tensors=each).source for each in (UNUSED, UNUSED, TENSORS)] == ["disk", "staged", "staged"]


def test_a_stalled_folder_does_not_hold_up_the_load_and_the_rest_is_read_afterwards(path, fast, monkeypatch):
    may_write, write_all = threading.Event(), draft.write_all
    monkeypatch.setattr(stage_job, "_BACKLOG_PARCELS", 1)
    monkeypatch.setattr(draft, "write_all", lambda *args: may_write.wait(60) and write_all(*args))
    load_into(module_for(TENSORS, torch.float16), path, staging=(staging := Staging(fast, 10**9)))
    assert not copies(fast)
    may_write.set()
    assert staging.wait(60)
    assert load(path, fast).source == "staged"


def test_nothing_more_is_read_while_the_disk_is_needed(path, fast):
    staging = Staging(fast, 10**9)
    staging.scheduler.host_may_read = (is_needed := threading.Event()).is_set
    is_needed.set()
    load_into(module_for(TENSORS), path, staging=staging)
    assert not staging.wait(0.3)
    staging.cancel()
    assert staging.wait(60)
    assert (copies(fast), leftovers(fast), staging.problem) == ([], [], None)


@pytest.mark.parametrize("reason", ["fast", "same drive"])
def test_only_a_model_on_another_and_slow_drive_is_staged(path, fast, monkeypatch, reason):
    monkeypatch.undo()
    monkeypatch.setattr(stage_job.drives, "storage_of", lambda path: stage_job.drives.Storage("SSD", ""))
    monkeypatch.setattr(stage_job, "SLOW_SPEED", 1 if reason == "fast" else 1e15)
    if reason == "fast":
        monkeypatch.setattr(stage_job, "on_one_drive", lambda source, folder: False)
    assert load(path, fast).problem is None
    assert not fast.exists()


def test_a_failed_load_leaves_no_copy(path, fast, reads):
    def fail_the_last(name):
        if len(reads) == 2:
            raise OSError(errno.EIO, "Input/output error")

    reads.before, staging = fail_the_last, Staging(fast, 10**9)
    with pytest.raises(CheckpointError, match="could not be read"):
        load_file(path, staging=staging)
    assert staging.wait(60)
    assert not copies(fast)


@pytest.mark.parametrize("cache_bytes", [0, 10**8])
@pytest.mark.parametrize("damage", ["one bit", "zeroed page", "moved", "cut short", "longer", "a shape", "hash", "all"])
def test_a_damaged_copy_is_discarded_and_made_again(path, fast, damage, cache_bytes):
    load(path, fast)
    (copy,), cache = copies(fast), WarmCache(cache_bytes)
    data, sha256 = copy.read_bytes(), read_copy(copy).sha256.encode()
    damaged = {
        "one bit": data[:-1] + bytes([data[-1] ^ 1]),
        "zeroed page": data[: 10**6] + bytes(4096) + data[10**6 + 4096 :],
        "cut short": data[:-9],
        "longer": data + b"x",
        "a shape": data.replace(b"[601,1023]", b"[1023,601]", 1),
        "moved": data[:-12288] + data[-8192:-4096] + data[-12288:-8192] + data[-4096:],
        "hash": data.replace(sha256, sha256[::-1]),
        "all": bytes(len(data)),
    }[damage]
    assert damaged != data
    copy.write_bytes(damaged)
    assert load(path, fast, cache=cache).source == "disk"
    assert load(path, fast, cache=cache).source == ("ram" if cache_bytes else "staged")
    assert copy.read_bytes() == data


def test_sums_of_pieces_add_up_wherever_they_are_cut():
    rng = random.Random(5)
    for _ in range(300):
        data = memoryview(rng.randbytes(rng.randrange(rng.choice([60, 60, 9000]))))
        offset, cut = rng.randrange(1, 4) * 4096 - rng.randrange(70), rng.randint(0, len(data))
        expected = sum((at // 4096 * 2 + 1) * byte << 8 * (at % 8) for at, byte in enumerate(data, offset)) % MODULUS
        assert (word_sum(data[:cut], offset) + word_sum(data[cut:], offset + cut)) % MODULUS == expected


def test_the_least_recently_used_copy_makes_room_and_nothing_else_is_removed(tmp_path, path, fast):
    fast.mkdir()
    own = [write(fast / name, TENSORS) for name in ("mine.safetensors", f"warmload-{'0' * 32}.safetensors")]
    first, second, third = (Path(shutil.copy(path, tmp_path / f"{name}.safetensors")) for name in "xyz")
    limit = int(2.5 * HALF_BYTES)
    for model in (first, second):
        load(model, fast, limit=limit)
    for copy in set(copies(fast)) - set(own):
        os.utime(copy, (1e9, 1e9))
    sources = [load(model, fast, limit=limit).source for model in (first, third, first, third, second)]
    assert sources == ["staged", "disk", "staged", "staged", "disk"]
    assert len(copies(fast)) == 4
    Staging(fast, 0).refresh()
    assert copies(fast) == sorted(own)


def test_a_model_over_the_limit_pushes_nothing_out(tmp_path, path, fast):
    load(small := write(tmp_path / "small.safetensors", few := {"w0": TENSORS["w0"]}), fast, tensors=few)
    assert "do not fit the staging limit of 2 MB" in load(path, fast, limit=2 * 10**6).problem
    assert load(small, fast, tensors=few).source == "staged"


def test_free_space_is_left(path, fast, monkeypatch):
    monkeypatch.setattr(folder, "FREE_BYTES_LEFT", 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9 + HALF_BYTES // 2))
    assert "1.00 GB are left alone" in load(path, fast).problem
    assert (copies(fast), leftovers(fast)) == ([], [])


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.ENODEV])
def test_a_folder_that_fails_in_mid_write_costs_only_the_speed_up(path, fast, monkeypatch, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(draft, "write_all", fail)
    assert os.strerror(code) in load(path, fast).problem
    assert (copies(fast), leftovers(fast)) == ([], [])


def test_a_folder_that_cannot_be_made_costs_only_the_speed_up(path):
    assert "cannot be written" in load(path, path / "below-a-file").problem


def test_a_folder_that_is_unplugged_in_mid_read_costs_only_the_speed_up(path, fast, reads):
    def unplug(name):
        if name.startswith("warmload-") and reads:
            raise OSError(errno.ENODEV, "No such device")

    load(path, fast)
    reads.clear()
    reads.before = unplug
    report = load(path, fast)
    assert (report.source, "so the original was used" in report.notes[0]) == ("disk", True)


def test_a_newer_versions_copy_is_left_alone(path, fast):
    load(path, fast)
    (copy,) = copies(fast)
    copy.write_bytes(newer := copy.read_bytes().replace(b'"warmload.staged":"2"', b'"warmload.staged":"3"'))
    assert load(path, fast).source == "disk"
    Staging(fast, 0).refresh()
    assert copy.read_bytes() == newer


@pytest.mark.parametrize("version", ["1", "2"])
def test_a_copy_of_each_format_opens(version):
    copy = read_copy(sample := Path(__file__).parents[1] / "support" / "stored" / version / "staged.safetensors")
    assert (copy.source.path.name, copy.source.size, len(copy.sha256)) == ("a.safetensors", 200, 64)
    assert (copy.source_header.shapes, copy.source_header.metadata) == ({"ema": (2,), "w": (2, 3)}, {"title": "x"})
    assert can_serve(copy.dtypes, copy.source_header, {"w": torch.float16})
    assert not can_serve(copy.dtypes, copy.source_header, {"w": torch.float32})
    _, _, _, start, end = copy.tensors["w"]
    assert word_sum(memoryview(sample.read_bytes()[start:end]), start) == copy.sums["w"]


def test_sharers_of_a_folder_keep_to_the_limit_together(tmp_path, path, fast):
    """A Staging shares nothing but the folder with another, so threads stand for processes."""
    models = [Path(shutil.copy(path, tmp_path / f"{name}.safetensors")) for name in "xyz"]
    failures, limit = [], int(2.5 * HALF_BYTES)

    def work(seed):
        try:
            for model in random.Random(seed).choices(models, k=5):
                load(model, fast, limit=limit)
                with (shared := Staging(fast, limit).folder)._locked():
                    assert sum(copy.size for copy in shared.copies()) <= limit
        except BaseException as error:
            failures.append(error)

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, leftovers(fast)) == ([], [])
    assert 0 < sum(copy.stat().st_size for copy in copies(fast)) <= limit


@pytest.mark.parametrize("step", ["draft.Draft.seal", "os.replace"])
def test_a_killed_writer_leaves_nothing_that_is_trusted(path, fast, step):
    code = f"""
import warmload
from warmload.loader import stage_job
from warmload.store.staged import draft, folder
stage_job.StageJob._is_worthwhile, folder.FREE_BYTES_LEFT, {step} = lambda *args: True, 0, hang
warmload.load_file(sys.argv[1], staging=warmload.Staging(sys.argv[2], 10**9))
"""
    kill_when_it_hangs(code, path, fast)
    assert not copies(fast)
    assert any(name.endswith(".part") for name in leftovers(fast))
    assert [load(path, fast).source for _ in range(2)] == ["disk", "staged"]
    assert leftovers(fast) == []


def test_the_settings_are_read_as_typed(tmp_path):
    assert parse_staging(" ", "nonsense", []) == (None, 0)
    assert parse_staging(f'"{tmp_path}" ', "1,5 GB", []) == (tmp_path, 1_500_000_000)
    with pytest.raises(ValueError, match="not a number"):
        parse_staging(tmp_path, "-1", [])
    with pytest.raises(ValueError, match="inside a models folder"):
        parse_staging(tmp_path / "fast", 5, [tmp_path])


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege on Windows")
def test_a_models_folder_that_is_a_link_is_no_place_for_copies(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "models").symlink_to(tmp_path / "library")
    with pytest.raises(ValueError, match="inside a models folder"):
        parse_staging(tmp_path / "library" / "fast", 5, [tmp_path / "models"])


def test_a_link_on_a_sleeping_drive_is_followed_once_the_drive_answers(tmp_path, monkeypatch):
    models, inside, has_woken = tmp_path / "models", tmp_path / "library" / "fast", threading.Event()

    def real_path(path):
        return has_woken.wait(60) and inside.parent if path == models else path

    monkeypatch.setattr(settings, "real_path", real_path)
    monkeypatch.setattr(stalls, "_BRIEF_SECONDS", 0)
    assert parse_staging(inside, 5, [models])[0] == inside
    has_woken.set()
    with pytest.raises(ValueError, match="inside a models folder"):
        wait_until(lambda: not parse_staging(inside, 5, [models]))


def test_a_folder_that_hangs_holds_up_no_read_of_the_originals_drive(path, fast, monkeypatch):
    is_stuck, answers, write_parcel = threading.Event(), threading.Event(), Draft.write
    monkeypatch.setattr(stage_job, "_BACKLOG_PARCELS", 0)  # All is fetched after the load.
    monkeypatch.setattr(Draft, "write", lambda *args: is_stuck.set() or (answers.wait(60) and write_parcel(*args)))
    load_file(path, staging=(staging := Staging(fast, 10**9)))
    try:
        assert is_stuck.wait(30)
        (job := HashJob(staging.scheduler, FileIdentity.of(path))).finish()
        assert job.wait(30)
    finally:
        answers.set()
    assert staging.wait(60)
