"""What a web UI remembers about a file does not pass to another of the same size and date."""

import hashlib
import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import any_host, twins
from support.any_host import KINDS, content, stock_image, switch
from support.waiting import wait_until

from warmload.system.identity import FileIdentity, Marks

FIRST, TWIN = "first.safetensors", "a.safetensors"
SAMPLE = Path(__file__).parents[1] / "support" / "stored" / "2" / "host-cache.json"


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def models(tmp_path, kind):
    for seed, folder in enumerate((tmp_path / "models", tmp_path / "other"), 1):
        folder.mkdir()
        (folder / FIRST).write_bytes(content(kind, 0))
        (folder / TWIN).write_bytes(content(kind, seed))
    twins.give_one_date(tmp_path)
    return tmp_path / "models"


def swap(models):
    twins.swap(models, models.with_name("other"))


@contextmanager
def start(kind, models, sections):
    """`sections` is the host's cache, which outlives it."""
    with any_host.start(kind, models, FIRST) as host:
        cache = host.hashes.cache
        for name, section in sections.items():
            cache.cache(name).update(section)
        yield host
        sections.update(cache.sections)


@pytest.mark.parametrize("hashed_by", ["a load", "the host"])
def test_a_swap_between_two_starts_gives_the_new_files_hash(kind, models, hashed_by):
    expected, sections = stock_image(kind, 2), {}
    with start(kind, models, sections) as host:
        if hashed_by == "a load":
            switch(host, TWIN)
        else:
            host.hashes.sha256(str(models / TWIN), f"checkpoint/{TWIN}")
    assert sections["hashes"][f"checkpoint/{TWIN}"]
    swap(models)
    with start(kind, models, sections) as host:
        assert switch(host, TWIN) == expected
        assert host.model.sd_checkpoint_info.sha256 == hashlib.sha256(content(kind, 2)).hexdigest()


def test_a_hash_from_before_the_stamps_is_kept_until_the_file_is_another(kind, models):
    entry = {"mtime": (models / TWIN).stat().st_mtime, "sha256": "0" * 64}
    sections = {"hashes": {f"checkpoint/{TWIN}": entry}}
    for is_swapped in (False, False, True):
        if is_swapped:
            swap(models)
        with start(kind, models, sections) as host:
            switch(host, TWIN)
            assert (host.model.sd_checkpoint_info.sha256 != entry["sha256"]) == is_swapped


@pytest.mark.usefixtures("slow_drive")
def test_the_table_and_the_next_switch_follow_a_swap(kind, models, tmp_path):
    expected = stock_image(kind, 2)
    with start(kind, models, {}) as host:
        host.set(warmload_staging_folder=str(tmp_path / "fast"))
        switch(host, TWIN)
        switch(host, FIRST)

        def is_held():
            return [(row.cached, row.staged) for row in host.adapter.host.manager.rows() if row.name == TWIN]

        wait_until(lambda: is_held() == [(True, True)] and host.adapter.service.staging.wait(60))
        wait_until(lambda: host.adapter.host._listing._followed)  # The manager has seen the first version.
        swap(models)
        wait_until(lambda: is_held() == [(False, False)])
        assert switch(host, TWIN) == expected


@pytest.mark.parametrize("kind", ["a1111"])
def test_a_prediction_type_of_format_1_answers_for_one_file_only(kind, models):
    entry = {"file": list(FileIdentity.of(models / TWIN).version), "predicts_v": True}
    with start(kind, models, {"warmload-v-prediction-1": {str(models / TWIN): entry}}):
        from warmload.hosts.webui.prediction import predicts_v

        assert [predicts_v(FileIdentity.of(models / TWIN), pytest.fail) for _ in range(2)] == [True, True]
        swap(models)
        assert predicts_v(FileIdentity.of(models / TWIN), lambda: False) is False
        assert predicts_v(FileIdentity.of(models / TWIN), pytest.fail) is False


@pytest.mark.parametrize("kind", ["a1111"])
def test_the_stored_sections_open(kind, models):
    file = FileIdentity(Path("a.safetensors"), 200, twins.DATE_NS, Marks(inode=7))
    with start(kind, models, json.loads(SAMPLE.read_text())) as host:
        from warmload.hosts.webui import hashes, prediction

        assert prediction.remembered(file) is True
        assert host.cache.cache(hashes.STORE)["checkpoint/a.safetensors"] == file.stamp
