import gc
from types import SimpleNamespace

from modules import readers, script_callbacks, sd_vae, shared
from modules.checkpoints import (  # noqa: F401
    CheckpointInfo,
    SkipWritingToConfig,
    checkpoint_aliases,
    checkpoints_list,
    get_closet_checkpoint_match,
    select_checkpoint,
)
from modules.timer import Timer
from modules_forge import forge_loader

model_data = SimpleNamespace(sd_model=None, loaded_sd_models=[])
heap_scans = []


def get_state_dict_from_checkpoint(pl_sd):
    return pl_sd


def read_state_dict(checkpoint_file, print_global_state=False, map_location=None):
    return readers.read(checkpoint_file)


def get_checkpoint_state_dict(checkpoint_info, timer):
    checkpoint_info.calculate_shorthash()
    return readers.read(checkpoint_info.filename)


def force_memory_deallocation():
    heap_scans.append(gc.collect(0))


def unload_first_loaded_model():
    model_data.loaded_sd_models.pop().forge_objects_original = None


def load_model(checkpoint_info=None, already_loaded_state_dict=None, forced_reload=False):
    info, loaded = checkpoint_info or select_checkpoint(), model_data.loaded_sd_models
    model = next((model for model in loaded if model.filename == info.filename), None)
    if model is not None:
        loaded.remove(model)
    if model is not None and not forced_reload:
        model_data.sd_model, loaded[:0] = model, [model]
        return model
    while len(loaded) >= shared.opts.sd_checkpoints_limit:
        unload_first_loaded_model()
    force_memory_deallocation()
    state_dict = already_loaded_state_dict or get_checkpoint_state_dict(info, Timer())
    model = forge_loader.load_model_for_a1111(timer=Timer(), checkpoint_info=info, state_dict=state_dict)
    model.filename, model_data.sd_model, loaded[:0] = info.filename, model, [model]
    shared.opts.data["sd_checkpoint_hash"] = info.sha256
    sd_vae.load_vae(model)
    script_callbacks.model_loaded_callback(model)
    return model


def reload_model_weights(sd_model=None, info=None, forced_reload=False):
    return load_model(info, None, forced_reload)
