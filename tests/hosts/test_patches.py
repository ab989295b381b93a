from types import ModuleType

from warmload.hosts.patches import Patches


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
