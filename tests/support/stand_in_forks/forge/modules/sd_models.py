import gc
from types import SimpleNamespace

import torch
from backend import memory_management
from backend.args import dynamic_args
from backend.loader import forge_loader
from modules import script_callbacks, shared
from modules.checkpoints import (  # noqa: F401
    CheckpointInfo,
    checkpoint_aliases,
    checkpoints_list,
    get_closet_checkpoint_match,
    select_checkpoint,
)
from modules.timer import Timer


class FakeInitialModel:
    pass


model_data = SimpleNamespace(sd_model=FakeInitialModel(), forge_loading_parameters={}, forge_hash="")


@torch.inference_mode()
def forge_model_reload():
    parameters = model_data.forge_loading_parameters
    if model_data.forge_hash == str(parameters):
        return model_data.sd_model, False
    if model_data.sd_model:
        model_data.sd_model = None
        memory_management.unload_all_models()
        gc.collect(0)
    Timer().record("unload existing model")
    info, dynamic_args.storage_dtype = parameters["checkpoint_info"], parameters["unet_storage_dtype"]
    model = forge_loader(info.filename, additional_state_dicts=parameters["additional_modules"])
    model.sd_checkpoint_info, model.sd_model_hash = info, info.calculate_shorthash()
    shared.opts.data["sd_checkpoint_hash"], model_data.sd_model = info.sha256, model
    script_callbacks.model_loaded_callback(model)
    model_data.forge_hash = str(parameters)
    return model, True
