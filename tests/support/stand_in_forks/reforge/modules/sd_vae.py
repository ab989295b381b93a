from copy import deepcopy

from modules import sd_models, shared


def load_vae(model):
    if shared.opts.sd_vae:
        model.base_vae = deepcopy(model.first_stage_model.state_dict())
        model.first_stage_model.load_state_dict(sd_models.read_state_dict(shared.opts.sd_vae))
