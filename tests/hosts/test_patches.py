from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

from warmload.hosts.patches import Patches, wrapped


def test_a_wrapper_for_the_time_being_leaves_other_threads_alone():
    host = ModuleType("host")
    host.load = before = lambda original: original
    with wrapped(host, "load", lambda *arguments, **options: "ours"), ThreadPoolExecutor(1) as other:
        assert (host.load(original="host"), other.submit(host.load, original="host").result()) == ("ours", "host")
    assert host.load is before


def test_a_patch_under_another_extensions_wrapper_is_neither_lost_nor_doubled():
    host, patches = ModuleType("host"), Patches()
    host.load = lambda: "host"
    patches.wrap(host, "load", lambda original: f"ours({original()})")
    beneath = host.load
    host.load = lambda: f"theirs({beneath()})"
    patches.undo()
    assert host.load() == "theirs(host)"
    for _ in range(2):
        patches.wrap(host, "load", lambda original: f"ours({original()})")
        assert host.load() == "theirs(ours(host))"


def test_a_replaced_attribute_is_put_back_unless_another_extension_has_set_it_since():
    host, patches = ModuleType("host"), Patches()
    host.old = host.taken = "host"
    for name in ("old", "new", "taken") * 2:
        patches.replace(host, name, object())
    host.taken = "theirs"
    patches.undo()
    assert (host.old, hasattr(host, "new"), host.taken) == ("host", False, "theirs")
