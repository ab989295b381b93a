from modules import layers

probes = []


def is_using_v_parameterization_for_sd2(state_dict):
    probes.append(float(state_dict[f"{layers.UNET}to_k.weight"][0, 0]))
    return False


def find_checkpoint_config(state_dict, info):
    if state_dict[f"{layers.UNET}to_k.weight"].shape[1] == 1024:
        is_using_v_parameterization_for_sd2(state_dict)
    return __file__
