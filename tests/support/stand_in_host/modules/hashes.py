import hashlib
import os
from pathlib import Path

from modules import cache, shared

files_read = []


def sha256_from_cache(filename, title):
    entry = cache.cache("hashes").get(title)
    return entry["sha256"] if entry and os.path.getmtime(filename) <= entry["mtime"] else None


def sha256(filename, title, use_addnet_hash=False):
    if sha256_from_cache(filename, title) is None and not shared.cmd_opts.no_hashing:
        files_read.append(filename)
        digest = hashlib.sha256(Path(filename).read_bytes()).hexdigest()
        cache.cache("hashes")[title] = {"mtime": os.path.getmtime(filename), "sha256": digest}
    return sha256_from_cache(filename, title)
