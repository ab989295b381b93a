"""Takes RAM at a steady pace, prints how many seconds that took, and holds it until its input closes.

python benchmarks/take_memory.py BYTES BYTES_PER_SECOND
"""

import mmap
import signal
import sys
import time

_BLOCK_BYTES = 16 << 20


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # The benchmark may have given up.
    nbytes, pace = map(float, sys.argv[1:])
    blocks: list[mmap.mmap] = []
    began = time.monotonic()
    while (taken := (len(blocks) + 1) * _BLOCK_BYTES) <= nbytes:
        blocks.append(mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
        time.sleep(max(0, began + taken / pace - time.monotonic()))
    print(time.monotonic() - began, flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
