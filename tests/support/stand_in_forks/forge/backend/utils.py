from modules import readers


def load_torch_file(ckpt, *, return_metadata=False):
    return readers.read(ckpt, return_metadata)
