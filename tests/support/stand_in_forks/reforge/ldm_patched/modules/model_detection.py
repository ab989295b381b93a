from modules import layers


class Config(layers.Config):
    clip_vision_prefix = None
    supported_inference_dtypes = ()
    vae_key_prefix = (layers.VAE,)
    process_unet_state_dict = process_vae_state_dict = staticmethod(dict)


def unet_prefix_from_state_dict(state_dict):
    return layers.UNET


def model_config_from_unet(state_dict, unet_key_prefix):
    return Config(state_dict)


def count_blocks(state_dict_keys, prefix_string):
    found = ([key for key in state_dict_keys if key.startswith(prefix_string.format(count))] for count in range(99))
    return next(count for count, keys in enumerate(found) if not keys)
