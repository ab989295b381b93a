import os
from copy import deepcopy
from types import SimpleNamespace

from modules import network, sd_models, shared

checkpoints_loaded = {}


def resolve_vae(checkpoint_file):
    beside = os.path.splitext(checkpoint_file)[0] + ".vae.safetensors"
    return SimpleNamespace(vae=shared.opts.sd_vae or (beside if os.path.exists(beside) else None))


def reload_vae_weights(sd_model=None):
    model = sd_model or shared.sd_model
    if model.loaded_vae_file != resolve_vae(model.sd_model_checkpoint).vae:
        model.cond_stage_model = model.cond_stage_model.wrapped
        if model.base_vae is not None:
            model.first_stage_model.load_state_dict(model.base_vae)
        load_vae(model)
        model.cond_stage_model = network.Hijacked(model.cond_stage_model)


def store_base_vae(model):
    model.base_vae = deepcopy(model.first_stage_model.state_dict())


def load_vae_dict(filename, map_location):
    return sd_models.read_state_dict(filename)


def load_vae(model):
    model.base_vae, model.loaded_vae_file = None, resolve_vae(model.sd_model_checkpoint).vae
    if model.loaded_vae_file:
        store_base_vae(model)
        model.first_stage_model.load_state_dict(load_vae_dict(model.loaded_vae_file, None))
