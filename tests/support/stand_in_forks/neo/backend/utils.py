from modules import readers


def load_torch_file(ckpt, *, return_metadata=False):
    try:
        return readers.read(ckpt, return_metadata)
    except Exception:
        raise ValueError("corrupt") from None
