from modules import gguf, readers  # noqa: F401


def load_torch_file(ckpt, *, return_metadata=False):
    return readers.read(ckpt, return_metadata)
