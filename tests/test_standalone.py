import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import torch
from support.browser import choose, open_page
from support.files import differences, noise, weights, write
from support.host import ROOT

from warmload import CheckpointError
from warmload.catalog.folder import list_checkpoints
from warmload.hosts.standalone.host import StandaloneHost

DROPDOWN = "#warmload_checkpoint"


@contextmanager
def serving(scratch, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "lib"), "TMPDIR": str(scratch), "TEMP": str(scratch)}
    command = [sys.executable, "-m", "warmload", "ui", "--port", "0", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
        try:
            yield next(match[0] for line in server.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
        finally:
            server.terminate()


def test_switching_loads_the_file_and_a_bad_one_changes_nothing(tmp_path):
    first, second = weights(1, count=2), weights(2, count=1) | {"other": noise(5)}
    write(tmp_path / "a.safetensors", first | {"model_ema.w0": noise(5)})
    write(tmp_path / "b.safetensors", second)
    (tmp_path / "bad.safetensors").write_text("<html>")
    write(tmp_path / "lora.safetensors", {"lora_unet_a.lora_up.weight": noise(2)})
    host = StandaloneHost(tmp_path, torch.device("cpu"), torch.float32)
    host.service.chosen_budget_bytes = 10**8
    for name, tensors, source in [("a", first, "disk"), ("b", second, "disk"), ("a", first, "ram")]:
        host.switch(f"{name}.safetensors")
        assert differences(host.tensors, tensors, torch.float32) == []
        assert host.service.log.reports[0].source == source
    for name, cause in [
        ("bad.safetensors", "web page"),
        ("lora.safetensors", "is a LoRA"),
        (str(tmp_path / "b.safetensors"), "not in the models folder"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            host.switch(name)
        assert (host.active, differences(host.tensors, first, torch.float32)) == ("a.safetensors", [])


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege on Windows")
def test_the_list_has_subfolders_and_survives_a_loop_of_links(tmp_path):
    (tmp_path / "xl").mkdir()
    for name in ("b.SafeTensors", "xl/a.safetensors", "notes.txt"):
        (tmp_path / name).touch()
    (tmp_path / "xl" / "loop").symlink_to(tmp_path)
    assert list(list_checkpoints(tmp_path)) == ["b.SafeTensors", "xl/a.safetensors"]


def test_ui_serves_labelled_samples_and_removes_them(tmp_path):
    with serving(tmp_path) as url, httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        assert client.get("/warmload/v1/loads").json() == []
        assert client.get("/").status_code == 200
        page = client.get("/config").text
        assert "generated samples" in page
        assert "generated-sample-a.safetensors" in page
    assert sys.platform == "win32" or not list(tmp_path.glob("warmload-samples-*"))  # Windows only kills.


@pytest.mark.browser
def test_the_dropdown_and_the_panel_in_a_browser(tmp_path):
    (models := tmp_path / "models").mkdir()
    markup = "<img src=x onerror=alert(1)>.safetensors" if sys.platform != "win32" else "a&amp;b.safetensors"
    for name in (markup, "plain.safetensors"):
        write(models / name, weights(count=1))
    (models / "cut.safetensors").write_bytes((models / markup).read_bytes()[:-9])
    with serving(tmp_path, "--models", str(models)) as url, open_page(url) as page:
        page.get_by_text("No loads yet").wait_for()
        newest = page.locator(".warmload-load").first
        for name in (markup, "plain.safetensors", markup, "cut.safetensors"):
            choose(page, DROPDOWN, name)
            newest.get_by_text(name, exact=True).wait_for()
            load = httpx.get(f"{url}/warmload/v1/loads", trust_env=False).json()[0]
            assert newest.locator(".warmload-badge").inner_text().lower() == (
                "failed" if load["error"] else load["source"]
            )
        assert "truncated" in newest.inner_text()
        assert page.locator("#warmload_panel img").count() == 0
        page.wait_for_function(f"name => document.querySelector('{DROPDOWN} input').value == name", arg=markup)
        assert len(httpx.get(f"{url}/warmload/v1/loads", trust_env=False).json()) == 4
