from ldm_patched.modules import model_detection, model_management, utils
from ldm_patched.modules.model_patcher import ModelPatcher
from modules import layers, shared
from modules.sd_models_config import find_checkpoint_config


def load_state_dict_guess_config(sd, encoder_file):
    config = model_detection.Config(sd)
    dtype = model_management.unet_dtype(weight_dtype=utils.weight_dtype(sd, layers.UNET))
    unet = layers.build("unet", layers.take(sd, layers.UNET), dtype)
    vae = layers.build("vae", layers.take(sd, layers.VAE))
    encoder_sd, _ = utils.load_torch_file(encoder_file, return_metadata=True)
    clip = layers.build("text_encoder", model_detection.Config(encoder_sd).process_clip_state_dict(encoder_sd))
    return layers.Engine(ModelPatcher, config.model_type(sd), unet, clip, vae)


def load_model_for_a1111(timer, checkpoint_info=None, state_dict=None):
    from modules.sd_text_encoder import text_encoder_options

    find_checkpoint_config(state_dict, checkpoint_info)
    chosen = [option.te_info for option in text_encoder_options if option.label == shared.opts.sd_text_encoder]
    model = load_state_dict_guess_config(state_dict, [*chosen, checkpoint_info][0].filename)
    model.sd_checkpoint_info, model.sd_model_hash = checkpoint_info, checkpoint_info.calculate_shorthash()
    return model
