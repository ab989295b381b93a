from modules import layers

detections = []


class Config(layers.Config):
    clip_vision_prefix = None
    supported_inference_dtypes = ()
    vae_key_prefix = (layers.VAE,)
    process_unet_state_dict = process_vae_state_dict = staticmethod(dict)


def unet_prefix_from_state_dict(state_dict):
    return layers.UNET


def model_config_from_unet(state_dict, unet_key_prefix):
    return Config(state_dict)


def detect_unet_config(state_dict, key_prefix, metadata=None):
    detections.append(key_prefix)
    first = state_dict[f"{key_prefix}input_blocks.0.0.weight"]
    return {
        "channels": [first.shape[0]],
        "blocks": count_blocks(list(state_dict.keys()), key_prefix + "input_blocks.{}."),
        "is_large": "tested" in state_dict and bool(state_dict["tested"].max() > 1),
        **(metadata or {}),
    }


def count_blocks(state_dict_keys, prefix_string):
    found = ([key for key in state_dict_keys if key.startswith(prefix_string.format(count))] for count in range(99))
    return next(count for count, keys in enumerate(found) if not keys)
