from modules import layers, readers


def load_torch_file(ckpt, return_metadata=False):
    return readers.read(ckpt, return_metadata)


def calculate_parameters(sd, prefix):
    return sum(tensor.nelement() for key, tensor in sd.items() if key.startswith(prefix))


def weight_dtype(sd, prefix):
    return sd[f"{prefix}to_k.weight"].dtype


def state_dict_prefix_replace(state_dict, replace_prefix, filter_keys):
    (prefix,) = replace_prefix
    return layers.take(state_dict, prefix)
