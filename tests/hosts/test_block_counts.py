import pytest
from support import forks

DETECTION = "ldm_patched.modules.model_detection"


class Name(str):
    looks = 0

    def startswith(self, prefix):
        self.looks += 1
        return super().startswith(prefix)


@pytest.mark.parametrize(
    ("pattern", "count"), [("blocks.{}.", 12), ("blocks.1.inner.{}", 2), ("{}.", 1), ("absent.{}.", 0), ("{{.{}", 1)]
)
def test_a_fork_counts_the_same_blocks_and_looks_at_other_names_once(tmp_path, pattern, count):
    other = Name("vae.weight")
    names = [other, "0.a", "{.0", "blocks.1.inner.0", "blocks.1.inner.1", *(f"blocks.{n}.w" for n in (*range(12), 13))]
    with forks.start("reforge", tmp_path) as host:
        count_blocks = host.module(DETECTION).count_blocks
        assert count_blocks(names, pattern) == count
        assert other.looks == 1 or pattern.startswith("{")
        assert count_blocks.__wrapped__(names, pattern) == count
