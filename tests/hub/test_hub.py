"""hf:// names, against a loopback server that answers as the hub does."""

import json
import os
import socket
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download, hf_api
from support.files import differences, module_for, weights, write, write_rank, write_shards
from support.host import ROOT
from support.hub import REPO, serving_hub

from warmload import CheckpointError, load_file, load_into
from warmload.cli import main
from warmload.hub import cache, models, retries
from warmload.hub.cache import HubCache
from warmload.hub.locate import locate
from warmload.hub.names import HubName, parse_hub_name

TENSORS = weights(count=3, shape=(600, 1024))
FILE = f"hf://{REPO}/one.safetensors"
TOKEN = "hf_secretsecretsecret"


def point_at(monkeypatch, url):
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, hf_api, file_download):  # Older versions copy the constants.
        monkeypatch.setattr(module, "ENDPOINT", url, raising=False)
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    write_shards(tmp_path / "repo" / "encoder", TENSORS)
    write(tmp_path / "repo" / "one.safetensors", TENSORS)
    with serving_hub(tmp_path / "repo") as hub:
        point_at(monkeypatch, hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


@pytest.fixture
def waits(hub, monkeypatch):
    """The seconds of each wait, which moves the hub's clock and takes no time."""
    seconds = []

    def sleep(duration):
        seconds.append(duration)
        hub.clock += duration

    monkeypatch.setattr(retries, "time", SimpleNamespace(sleep=sleep, time=lambda: hub.clock))
    # Some versions of the client try a lost connection again themselves.
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    return seconds


def start_together(monkeypatch, count):
    """Holds each of so many loads before the repository's lock, until all are there."""
    together, repository_lock = threading.Barrier(count), HubCache.repository_lock

    def lock_when_all_are_here(self):
        together.wait(60)
        return repository_lock(self)

    monkeypatch.setattr(HubCache, "repository_lock", lock_when_all_are_here)
    monkeypatch.setattr(cache, "_QUIET_WAIT_SECONDS", 0)
    monkeypatch.setattr(cache, "_POLL_SECONDS", 0.002)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("hf://a/b", ("a/b", "main", "")),
        ("hf://a/b.c@v1.0/x/y z.safetensors", ("a/b.c", "v1.0", "x/y z.safetensors")),
        ("hf://a/b@refs/pr/3/x/", ("a/b", "refs/pr/3", "x")),
        ("hf://a/b@feature%2Fnew/x", ("a/b", "feature/new", "x")),
        (Path("hf://a/b/x"), ("a/b", "main", "x")),
    ],
)
def test_names(text, name):
    assert parse_hub_name(text) == HubName(*name)


@pytest.mark.parametrize(
    "text", ["hf://", "hf://a", "hf://a/b/../x", "hf://../b/x", "hf://a/b@..%2Fx/y", "hf://a/b@/x"]
)
def test_a_bad_name_is_refused(hub, text):
    with pytest.raises(CheckpointError, match="not a hub model's name"):
        load_file(text)
    assert hub.requests == []


@pytest.mark.parametrize("path", ["one.safetensors", "encoder/model.safetensors.index.json", "encoder", ""])
def test_a_model_is_downloaded_once_and_then_costs_no_request(hub, path):
    assert differences(load_file(f"hf://{REPO}/{path}"), TENSORS) == []
    assert hub.sent == {name: (hub.folder / name).stat().st_size for name in hub.sent}
    hub.requests.clear()
    load_into(module := module_for(TENSORS), f"hf://{REPO}/{path}")
    assert differences(module, TENSORS) == []
    assert hub.requests == []


def test_the_cache_is_shared_with_the_hubs_own_client(hub):
    load_file(FILE)
    ours = huggingface_hub.hf_hub_download(
        REPO, "one.safetensors", local_files_only=True, cache_dir=constants.HF_HUB_CACHE
    )
    assert differences(load_file(ours), TENSORS) == []
    assert not huggingface_hub.scan_cache_dir(constants.HF_HUB_CACHE).warnings
    for file in (hub.folder / "encoder").iterdir():
        huggingface_hub.hf_hub_download(REPO, f"encoder/{file.name}", cache_dir=constants.HF_HUB_CACHE)
    hub.requests.clear()
    assert differences(load_file(f"hf://{REPO}/encoder"), TENSORS) == []
    assert hub.requests == []


@pytest.mark.parametrize("are_refused", [True, False])
def test_without_links_the_file_goes_into_the_snapshot(hub, monkeypatch, are_refused):
    def refuse(*args):
        raise OSError("A required privilege is not held by the client")

    if are_refused:
        monkeypatch.setattr(Path, "symlink_to", refuse)
    else:
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True, raising=False)
    assert differences(load_file(FILE), TENSORS) == []
    assert [path.name for path in Path(constants.HF_HUB_CACHE).glob("models*/[bs]*/**/*") if path.is_file()] == [
        "one.safetensors"
    ]


def test_a_revision_is_kept_apart_and_shares_unchanged_files(hub):
    load_file(FILE)
    hub.revisions |= {"v2": "b" * 40, "refs/pr/1": "c" * 40}
    load_file(f"hf://{REPO}@v2/one.safetensors")
    assert len([request for request in hub.requests if request.method == "GET"]) == 1
    write(hub.folder / "one.safetensors", newer := weights(1, count=1))
    assert differences(load_file(f"hf://{REPO}@refs/pr/1/one.safetensors"), newer) == []
    assert differences(load_file(f"hf://{REPO}@{'a' * 40}/one.safetensors"), TENSORS) == []


def test_the_commands_take_a_hub_name(hub, tmp_path, capsys):
    assert main(["inspect", f"hf://{REPO}/encoder", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["shards"]) == 3
    assert main(["bench", f"hf://{REPO}/encoder", "--runs", "1", "--device", "cpu"]) == 0
    assert main(["convert", f"hf://{REPO}/encoder", str(merged := tmp_path / "merged.safetensors")]) == 0
    assert differences(load_file(merged), TENSORS) == []


@pytest.mark.parametrize("path", ["save", "save/shard-00002-model-00001-of-00001.safetensors"])
def test_the_converter_gets_every_ranks_slices(hub, tmp_path, path):
    for rank, rows in enumerate(TENSORS["w0"].split(300)):
        write_rank(hub.folder / "save", rank + 1, {"w0": (rows, (rank * 300, 0))})
    for merged in (tmp_path / "first.safetensors", tmp_path / "second.safetensors"):
        hub.requests.clear()
        assert main(["convert", f"hf://{REPO}/{path}", str(merged), "--ranks", str(rank + 1)]) == 0
        assert differences(load_file(merged), {"w0": TENSORS["w0"]}) == []
    assert hub.requests == []


def test_a_model_stays_cached_when_another_download_moves_the_revision(hub):
    load_file(FILE)
    hub.revisions["main"] = "b" * 40
    load_file(f"hf://{REPO}/encoder")
    hub.requests.clear()
    assert differences(load_file(FILE), TENSORS) == []
    assert hub.requests == []


def test_a_listing_is_shared_for_a_while_but_pins_no_commit(hub, monkeypatch):
    for _ in range(3):
        with pytest.raises(CheckpointError, match="no such folder"):
            load_file(f"hf://{REPO}/decoder")
    assert len(hub.requests) == 1
    hub.revisions["main"] = "b" * 40
    monkeypatch.setattr(models, "_LISTING_SECONDS", 0)
    assert differences(load_file(f"hf://{REPO}/encoder"), TENSORS) == []


def test_those_who_waited_share_a_failure_and_a_later_load_tries_again(hub, monkeypatch):
    hub.failures = [(429, {"Retry-After": "86400"})]
    with monkeypatch.context() as patch, ThreadPoolExecutor(4) as pool:
        start_together(patch, 4)
        loads = [pool.submit(load_file, FILE) for _ in range(4)]
        assert all("Try again in 86400 s" in str(load.exception()) for load in loads)
    assert len(hub.requests) == 1
    assert differences(load_file(FILE), TENSORS) == []


def test_an_expired_address_is_asked_for_again(hub, waits):
    hub.file_failures = [(403, {})]
    assert differences(load_file(FILE), TENSORS) == []


def test_a_token_that_cannot_be_sent_is_in_no_error(hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"{TOKEN}\u200b")
    with pytest.raises(CheckpointError, match="Copy it again") as refusal:
        load_file(FILE)
    assert refusal.value.__context__ is None


def test_a_broken_download_goes_on_where_it_stopped_also_in_a_later_run(hub, waits):
    hub.cut_after = [2**20, *[0] * retries.MAX_TRIES]
    with pytest.raises(CheckpointError, match="goes on from where it stopped"):
        load_file(FILE)
    hub.cut_after = [2**20]
    assert differences(load_file(FILE), TENSORS) == []
    assert hub.sent["one.safetensors"] == (hub.folder / "one.safetensors").stat().st_size


def test_a_server_that_ignores_the_range_is_read_from_the_start(hub, waits):
    hub.cut_after, hub.ignores_ranges = [2**20], True
    assert differences(load_file(FILE), TENSORS) == []


@pytest.mark.skipif(not cache.is_commit("b" * 64), reason="this client knows only SHA-1 commits")
def test_a_repository_may_have_sha256_commits(hub):
    hub.revisions["main"], hub.garbles = "b" * 64, True
    with pytest.raises(CheckpointError, match=r"index\.json arrived damaged"):
        load_file(f"hf://{REPO}/encoder")
    hub.garbles = False
    assert differences(load_file(f"hf://{REPO}/encoder"), TENSORS) == []


def test_a_download_that_arrives_damaged_is_not_kept(hub):
    hub.garbles = True
    with pytest.raises(CheckpointError, match="arrived damaged"):
        load_file(FILE)
    hub.garbles = False
    assert differences(load_file(FILE), TENSORS) == []


@pytest.mark.parametrize("where", ["failures", "file_failures"])
@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "17"}, 17),
        (429, {"RateLimit": '"resolvers";r=0;t=55'}, 55),
        (429, {"RateLimit": '"resolvers";r=900;t=55'}, 1),
        (503, {"Retry-After": formatdate(45, usegmt=True)}, 45),
        (502, {"RateLimit": '"resolvers";r=900;t=55'}, 1),
    ],
)
def test_the_servers_stated_wait_is_honoured(hub, waits, where, status, headers, seconds):
    setattr(hub, where, [(status, headers)])
    assert differences(load_file(FILE), TENSORS) == []
    assert len(waits) == 1
    assert seconds <= waits[0] <= seconds + 0.5


@pytest.mark.parametrize(
    ("failure", "cause", "tries"),
    [
        ((500, {}), "keeps failing with HTTP 500", retries.MAX_TRIES),
        ((429, {"Retry-After": "250"}), "limiting requests.*Try again in 250 s", 3),
        ((429, {"Retry-After": "86400"}), "Try again in 86400 s", 1),
    ],
)
def test_retries_have_a_bound(hub, waits, failure, cause, tries):
    hub.failures = [failure] * 100
    with pytest.raises(CheckpointError, match=cause):
        load_file(FILE)
    assert len(hub.requests) == tries
    assert sum(waits) <= retries.MAX_WAIT_SECONDS


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf://owner/other/x.safetensors", "repository owner/other was not found"),
        ("hf://owner/other", "repository owner/other was not found"),
        (f"hf://{REPO}@v9/one.safetensors", "has no revision v9"),
        (f"hf://{REPO}/x.safetensors", "no such file"),
        (f"hf://{REPO}/decoder", "no such folder"),
        (f"hf://{REPO}/model.ckpt", "not a safetensors file"),
    ],
)
def test_what_is_missing_is_named_at_once(hub, waits, name, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_file(name)
    assert waits == []


def test_a_missing_shard_is_named_and_an_index_cannot_lead_elsewhere(hub):
    (hub.folder / "encoder" / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"model-00002-of-00003\.safetensors was not found"):
        load_file(f"hf://{REPO}/encoder")
    (hub.folder / "bad.safetensors.index.json").write_text('{"weight_map": {"a": "../../../x"}}')
    with pytest.raises(CheckpointError, match="outside its folder"):
        load_file(f"hf://{REPO}/bad.safetensors.index.json")


def test_a_gated_model_needs_the_token_which_goes_nowhere_else(hub, capsys, caplog):
    hub.token = "another"
    with pytest.raises(CheckpointError, match="is gated") as refusal:
        load_file(FILE)
    hub.token = TOKEN
    assert differences(load_file(FILE), TENSORS) == []
    assert [r.headers.get("authorization") for r in hub.requests if r.path.startswith("/files/")] == [None]
    assert TOKEN not in "".join([*traceback.format_exception(refusal.value), *capsys.readouterr(), caplog.text])
    assert refusal.value.__context__ is None


def test_offline_has_its_own_message_and_a_cached_model_still_loads(hub, waits, monkeypatch):
    load_file(FILE)
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        point_at(monkeypatch, f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(CheckpointError, match="cannot be reached"):
            load_file(f"hf://{REPO}/encoder")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        load_file(f"hf://{REPO}/encoder")
    assert differences(load_file(FILE), TENSORS) == []


@pytest.mark.parametrize("name", [FILE, f"hf://{REPO}/encoder"])
def test_a_hub_that_never_answers_is_given_up(hub, waits, monkeypatch, name):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(monkeypatch, f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(CheckpointError, match="cannot be reached"):
            load_file(name)


@pytest.mark.parametrize("name", [FILE, f"hf://{REPO}/encoder"])
def test_a_login_page_is_not_taken_for_the_hub(hub, name):
    hub.failures = [(200, {"Content-Type": "text/html"})]
    with pytest.raises(CheckpointError, match="did not come from a hub"):
        load_file(name)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_the_other_users_of_a_shared_cache_can_take_our_lock(hub):
    with HubCache(REPO).repository_lock():
        (lock,) = Path(constants.HF_HUB_CACHE).glob(".locks/*/*.lock")
        assert lock.stat().st_mode & 0o777 == 0o664


def test_a_cache_that_cannot_be_written_is_explained(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.folder / "one.safetensors" / "cache"))
    with pytest.raises(CheckpointError, match="could not be saved in the hub cache"):
        load_file(FILE)


def test_a_download_shows_its_progress(hub, capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "HF_HUB_DISABLE_PROGRESS_BARS", False)
    load_file(FILE)
    assert "one.safetensors: 100%" in capsys.readouterr().err


def test_many_loads_under_a_rate_limit_download_each_file_once(hub, waits, monkeypatch):
    """Each takes the lock file by itself, as a process would."""
    hub.limit = (3, 60)
    start_together(monkeypatch, 16)
    with ThreadPoolExecutor(16) as pool:
        assert len(set(pool.map(locate, [f"hf://{REPO}/encoder"] * 16))) == 1
    assert hub.sent == {f"encoder/{file.name}": file.stat().st_size for file in (hub.folder / "encoder").iterdir()}
    assert len([request for request in hub.requests if request.path.startswith("/api/")]) == 1
    assert len(waits) == hub.refused > 0
    assert len(hub.requests) < 16


def test_a_local_model_does_not_even_import_the_client(hub):
    code = f"""
import sys, warmload, warmload.cli, warmload.manager.manager
warmload.load_file({str(hub.folder / "encoder")!r})
sys.exit("huggingface_hub" in sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(ROOT / "lib"), "HF_ENDPOINT": hub.url}
    assert (subprocess.call([sys.executable, "-c", code], env=environment), hub.requests) == (0, [])
