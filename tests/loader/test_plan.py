"""Plans as tables, with no disk and no thread."""

import pytest
import torch

from warmload.formats.header import Header
from warmload.loader.plan import Inventory, Origin, plan_load, plan_page_cache_read
from warmload.transfer.spans import pack

RAM, UNPACKED, STAGED, FILE = Origin
FULL, HALF, BRAIN = torch.float32, torch.float16, torch.bfloat16
TENSORS = pack((name, FULL, (25,)) for name in "abc")  # 100 bytes each.
HEADER, PICKLE = Header(TENSORS, {}, 8), Header(TENSORS, {}, 0)


def dtypes(names, dtype=FULL):
    return dict.fromkeys(names, dtype)


def steps(plan):
    return [(step.origin, "".join(sorted(step.names))) for step in plan.steps]


@pytest.mark.parametrize(
    ("needed", "inventory", "expected"),
    [
        ("abc", Inventory(), [(FILE, "abc")]),
        ("abc", Inventory(cached="abc"), [(RAM, "abc")]),
        ("abc", Inventory(cached="abc", staged=dtypes("abc")), [(RAM, "abc")]),
        ("abc", Inventory(cached="a", to_cache="b"), [(RAM, "a"), (FILE, "bc")]),
        ("abc", Inventory(cached="a", staged=dtypes("bc")), [(RAM, "a"), (STAGED, "bc")]),
        ("ab", Inventory(), [(FILE, "ab")]),
        ("ab", Inventory(to_cache="abc"), [(FILE, "abc")]),
        ("abc", Inventory(staged=dtypes("ab")), [(FILE, "abc")]),
        ("abc", Inventory(staged=dtypes("abc", HALF)), [(FILE, "abc")]),
        ("abc", Inventory(unpacked="abc", staged=dtypes("abc")), [(UNPACKED, "abc")]),
        ("abc", Inventory(unpacked="ab"), [(FILE, "abc")]),
    ],
    ids=range(11),
)
def test_each_tensor_comes_from_the_nearest_origin(needed, inventory, expected):
    assert steps(plan_load(HEADER, needed, dtypes("abc"), inventory)) == expected


@pytest.mark.parametrize(
    ("kept", "wanted", "origin"), [(FULL, HALF, STAGED), (HALF, HALF, STAGED), (HALF, BRAIN, FILE)]
)
def test_a_narrowed_copy_serves_only_its_own_precision(kept, wanted, origin):
    assert plan_load(HEADER, "abc", dtypes("abc", wanted), Inventory(staged=dtypes("abc", kept))).origin is origin


def test_a_pickle_is_unpacked_unless_a_copy_serves():
    assert plan_load(PICKLE, "abc", dtypes("abc"), Inventory()).origin is UNPACKED
    assert plan_load(PICKLE, "abc", dtypes("abc"), Inventory(staged=dtypes("abc"))).origin is STAGED


@pytest.mark.parametrize(
    ("inventory", "expected", "fills_page_cache"),
    [
        (Inventory(to_cache="abc", page_cache_bytes=999), "abc", False),
        (Inventory(to_cache="a", page_cache_bytes=300), "abc", True),
        (Inventory(to_cache="a", page_cache_bytes=299), "a", False),
        (Inventory(cached="a", page_cache_bytes=200), "bc", True),
        (Inventory(), "", False),
    ],
    ids=range(5),
)
def test_a_prefetch_reads_only_what_would_stay(inventory, expected, fills_page_cache):
    plan = plan_load(HEADER, (), dtypes("abc"), inventory)
    assert (steps(plan), plan.fills_page_cache) == ([(FILE, expected)], fills_page_cache)


@pytest.mark.parametrize(
    ("header", "there", "keeps", "hashes", "stages"),
    [
        (HEADER, {"cached": "ab"}, False, False, {}),
        (HEADER, {"to_cache": "ab"}, True, True, dtypes("ab", HALF)),
        (HEADER, {"staged": dtypes("ab")}, False, False, {}),
        (HEADER, {"staged": dtypes("bc", BRAIN)}, False, True, {"a": HALF, "b": FULL, "c": BRAIN}),
        (HEADER, {"unpacked": "ab"}, False, False, dtypes("ab", HALF)),
        (HEADER, {"unpacked": "ab", "staged": dtypes("c")}, False, False, {}),
        (HEADER, {"unpacked": "ab", "unpacked_is_staged": True}, False, False, {}),
        (PICKLE, {}, False, False, dtypes("ab", HALF)),
    ],
    ids=range(8),
)
def test_what_else_gets_the_bytes(header, there, keeps, hashes, stages):
    plan = plan_load(header, "ab", dtypes("ab", HALF), Inventory(**there, may_stage=True, needs_hash=True))
    assert (plan.keeps, plan.hashes, plan.stages) == (keeps, hashes, stages)


def test_a_file_that_the_web_ui_maps_is_read_whole_through_the_page_cache():
    plan = plan_page_cache_read(needs_hash=True)
    assert (plan.origin, plan.reads_whole_file, plan.fills_page_cache, plan.hashes) == (FILE, True, True, True)


def test_a_file_that_is_hashed_afterwards_is_read_through_the_page_cache():
    plans = [plan_load(HEADER, "abc", dtypes("abc"), Inventory(is_read_again=flag)) for flag in (False, True)]
    assert [(plan.fills_page_cache, plan.hashes) for plan in plans] == [(False, False), (True, False)]
