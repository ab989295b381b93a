"""The forks count a file's blocks by going through every name for each, which is most of their detection's time."""

import ast
import sys
from collections.abc import Iterable, Iterator

from ..patches import Function, Wrapper
from ..webui.seams import definitions, first_difference

_MODULES = ("huggingface_guess.detection", "ldm_patched.modules.model_detection")


def wrappers() -> Iterator[Wrapper]:
    for name in _MODULES:
        if name in sys.modules and _counts_by_prefix(name):
            yield sys.modules[name], "count_blocks", _count_among_candidates


def _count_among_candidates(original: Function, state_dict_keys: Iterable[str], prefix_string: str) -> int:
    start = prefix_string.partition("{")[0].partition("}")[0]
    return int(original([key for key in state_dict_keys if key.startswith(start)], prefix_string))


def _counts_by_prefix(module_name: str) -> bool:
    if first_difference({module_name: {"count_blocks": "state_dict_keys, prefix_string"}}):
        return False
    source = ast.unparse(definitions(module_name)["count_blocks"])
    return ".startswith(prefix_string.format(count))" in source and source.count("state_dict_keys") == 2
