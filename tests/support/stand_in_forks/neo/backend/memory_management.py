from modules.vram import *  # noqa: F403

current_loaded_models = []


def load_models_gpu(models):
    for patcher in models:
        patcher.load()


def cleanup_models_gc():
    pass


def unload_all_models():
    current_loaded_models.clear()
