import sys

import pytest

from warmload.common.units import GIB
from warmload.store.budget import cache_budget, parse_budget
from warmload.system import memory
from warmload.system.memory import SystemMemory, cgroup_limits, measure_memory
from warmload.system.paging_file import Volume, room_to_grow

SD15, SDXL = 2_130_000_000, 6_940_000_000
DESKTOP_AND_WEB_UI = 7 * GIB


def machine(gigabytes, held=0):
    return SystemMemory(gigabytes * GIB, gigabytes * GIB - DESKTOP_AND_WEB_UI - held)


@pytest.mark.parametrize(("gigabytes", "sd15", "sdxl"), [(16, 3, 1), (32, 10, 3), (64, 25, 7)])
def test_how_many_models_stay_warm(gigabytes, sd15, sdxl):
    budget = cache_budget(machine(gigabytes))
    assert (budget // SD15, budget // SDXL) == (sd15, sdxl)


@pytest.mark.parametrize(("gigabytes", "sdxl"), [(16, 0), (32, 2), (64, 6)])
def test_weights_in_ram_count_once_whether_they_are_there_or_on_their_way(gigabytes, sdxl):
    budget = cache_budget(machine(gigabytes), incoming_bytes=SDXL)
    assert (budget, budget // SDXL) == (cache_budget(machine(gigabytes, held=SDXL)), sdxl)


def test_a_model_that_just_fits_stays_whole_while_free_memory_wavers():
    reserve = 32 * GIB // 10
    assert cache_budget(SystemMemory(32 * GIB, reserve - GIB // 8), SDXL) == SDXL
    assert cache_budget(SystemMemory(32 * GIB, reserve - GIB // 2), SDXL) == SDXL - GIB // 2


@pytest.mark.parametrize(
    ("settings", "free", "growth"),
    [
        ([r"?:\pagefile.sys"], 500, 46),
        ([r"c:\pagefile.sys"], 500, 46),
        ([r"C:\pagefile.sys 0 0"], 500, 46),
        ([r"C:\pagefile.sys 0 0"], 12, 10),
        ([r"s:\pagefile.sys 0 0"], 500, 6),
        ([r"c:\pagefile.sys 2048 2048"], 500, 0),
        ([r"c:\pagefile.sys 2048 8192"], 500, 6),
        ([r"c:\pagefile.sys 1024 1024", r"d:\pagefile.sys 1024 4096 "], 500, 3),
        ([r"z:\pagefile.sys"], 500, 0),
        ([""], 500, 0),
        ([], 500, 0),
    ],
)
def test_a_paging_file_that_can_grow_is_told_from_a_fixed_one(settings, free, growth):
    def volume_of(letter):
        return None if letter == "z" else Volume((64 if letter == "s" else 1000) * GIB, free * GIB)

    assert room_to_grow(settings, 16 * GIB, 2 * GIB, volume_of) == growth * GIB


def test_filling_the_cache_does_not_shrink_its_budget():
    assert cache_budget(machine(32, held=SDXL), SDXL, 0) == cache_budget(machine(32), 0, 0)


@pytest.mark.parametrize("chosen", [None, 20 * GIB])
def test_it_shrinks_under_pressure(chosen):
    assert cache_budget(SystemMemory(32 * GIB, GIB // 4), 2 * SDXL, 0, chosen) < 2 * SDXL
    assert cache_budget(SystemMemory(32 * GIB, 0), 0, 0, chosen) == 0


def test_a_chosen_budget_may_use_the_reserve():
    assert cache_budget(machine(16)) < 8 * GIB == cache_budget(machine(16), chosen_bytes=8 * GIB)


@pytest.mark.parametrize(
    ("setting", "nbytes"), [("Automatic", None), ("", None), ("0", 0), (12, 12 * 10**9), (" 1,5 GB", 15 * 10**8)]
)
def test_the_setting(setting, nbytes):
    assert parse_budget(setting) == nbytes


@pytest.mark.parametrize("setting", ["lots", "-1", "nan", "inf"])
def test_a_bad_setting(setting):
    with pytest.raises(ValueError, match="number of gigabytes"):
        parse_budget(setting)


def limits_in(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return list(cgroup_limits(root))


def test_cgroup_v2_counts_an_ancestor_and_frees_the_file_cache(tmp_path):
    files = {
        "proc/self/cgroup": "0::/pod/app\n",
        "sys/fs/cgroup/pod/app/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "1000\n",
        "sys/fs/cgroup/pod/memory.current": "900\n",
        "sys/fs/cgroup/pod/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n",
    }
    assert limits_in(tmp_path, files) == [SystemMemory(1000, 400)]


def test_cgroup_v1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/docker/1\n4:memory:/docker/1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 50\n",
    }
    assert limits_in(tmp_path, files) == [SystemMemory(1000, 150)]


@pytest.mark.parametrize(("limit", "counters"), [(2**63 - 4096, "hierarchical_memory_limit 1000\n"), (1000, None)])
def test_cgroup_v1_below_a_hidden_ancestor_or_without_counters(tmp_path, limit, counters):
    files = {
        "proc/self/cgroup": "4:memory:/task/1\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{limit}\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
    } | ({"sys/fs/cgroup/memory/memory.stat": counters} if counters else {})
    assert limits_in(tmp_path, files) == [SystemMemory(1000, 100)]


def test_cgroup_v2_is_throttled_before_its_hard_limit(tmp_path):
    files = {f"sys/fs/cgroup/memory.{name}": text for name, text in [("max", "900"), ("high", "700"), ("current", "1")]}
    assert limits_in(tmp_path, files | {"proc/self/cgroup": "0::/\n"}) == [SystemMemory(700, 699)]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot decode such names")
def test_a_cgroup_may_have_any_name(tmp_path):
    limits_in(tmp_path, {"proc/self/cgroup": "", "sys/fs/cgroup/memory.max": "9", "sys/fs/cgroup/memory.current": "1"})
    (tmp_path / "proc/self/cgroup").write_bytes(b"1:cpu:/caf\xe9\rb\n0::/\n")
    assert list(cgroup_limits(tmp_path)) == [SystemMemory(9, 8)]


def test_a_cgroup_limit_caps_the_machine(monkeypatch):
    monkeypatch.setattr(memory, "cgroup_limits", lambda: [SystemMemory(1000, 400)])
    assert measure_memory() == SystemMemory(1000, 400)


@pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
def test_commit_headroom_caps_what_is_available(monkeypatch):
    assert GIB // 16 < memory.commit_headroom() < 2**50
    monkeypatch.setattr(memory, "commit_headroom", lambda: 400)
    assert measure_memory().available == 400
    assert measure_memory(untouched_bytes=50).available == 450
