import hashlib
import os
from pathlib import Path

from modules import cache, shared

files_read = []


def sha256_from_cache(filename, title, use_addnet_hash=False):
    entry = cache.cache("hashes-addnet" if use_addnet_hash else "hashes").get(title)
    return entry["sha256"] if entry and os.path.getmtime(filename) <= entry["mtime"] else None


def sha256(filename, title, use_addnet_hash=False):
    if sha256_from_cache(filename, title, use_addnet_hash) is None and not shared.cmd_opts.no_hashing:
        files_read.append(filename)
        content = Path(filename).read_bytes()
        digest = addnet_hash_safetensors(content) if use_addnet_hash else hashlib.sha256(content).hexdigest()
        section = cache.cache("hashes-addnet" if use_addnet_hash else "hashes")
        section[title] = {"mtime": os.path.getmtime(filename), "sha256": digest}
    return sha256_from_cache(filename, title, use_addnet_hash)


def addnet_hash_safetensors(content):
    return hashlib.sha256(content[8 + int.from_bytes(content[:8], "little") :]).hexdigest()
