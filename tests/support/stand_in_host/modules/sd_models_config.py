probes = []


def find_checkpoint_config_near_filename(info):
    return None


def is_using_v_parameterization_for_sd2(state_dict):
    probes.append(float(state_dict["model.diffusion_model.norm.weight"][0]))  # Needs real weights.
    return probes[-1] < 0


def find_checkpoint_config(state_dict, info):
    return guess_model_config_from_state_dict(state_dict, info.filename)


def guess_model_config_from_state_dict(sd, filename):
    key = sd.get("model.diffusion_model.attn2.to_k.weight")
    if key is not None and key.shape[1] == 1024:
        return "v2-v" if is_using_v_parameterization_for_sd2(sd) else "v2"
    return "v1"
