from copy import deepcopy

from modules import sd_models, shared


def store_base_vae(model):
    model.base_vae = deepcopy(model.first_stage_model.state_dict())


def load_vae_dict(filename, map_location):
    return sd_models.read_state_dict(filename)


def load_vae(model):
    model.base_vae, model.loaded_vae_file = None, shared.opts.sd_vae
    if model.loaded_vae_file:
        store_base_vae(model)
        model.first_stage_model.load_state_dict(load_vae_dict(model.loaded_vae_file, None))
