from types import SimpleNamespace

dynamic_args = SimpleNamespace(storage_dtype=None, metadata=None, kontext=False)
