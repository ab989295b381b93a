"""The forks' guard around a reader. After any error it renames the file, and like Neo's it hides the cause."""

import os


def build_loaded(module, loader_name):
    original_loader = getattr(module, loader_name)

    def loader(*args, **kwargs):
        try:
            return original_loader(*args, **kwargs)
        except Exception:
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, str) and os.path.isfile(argument):
                    os.replace(argument, f"{argument}.corrupted")
            raise BufferError from None

    setattr(module, loader_name, loader)
