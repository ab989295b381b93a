import hashlib
import os

from modules import network, paths, requests, scripts, sd_models, sd_samplers_common, sd_vae, shared
from modules.requests import Processed, StableDiffusionProcessing
from support.files import raw_bytes


class StableDiffusionProcessingTxt2Img(StableDiffusionProcessing):
    cached_c, cached_uc, cached_hr_c, cached_hr_uc = [None], [None], [None], [None]


def create_infotext(p):
    return requests.describe(p)


def process_images(p):
    scripts.ScriptRunner().before_process(p)
    stored = {name: shared.opts.data[name] for name in p.override_settings}
    try:
        if "sd_model_checkpoint" not in p.override_settings:
            sd_models.reload_model_weights()
        for name, value in p.override_settings.items():
            shared.opts.data[name] = value
            if name == "sd_model_checkpoint":
                sd_models.reload_model_weights()
            if name == "sd_vae":
                sd_vae.reload_vae_weights()
        return process_images_inner(p)
    finally:
        shared.opts.data.update(stored)
        if "sd_vae" in stored:
            sd_vae.reload_vae_weights()


def process_images_inner(p):
    image = None
    for batch in requests.batches(p):
        if batch == 0:
            with open(os.path.join(paths.data_path, "params.txt"), "w", encoding="utf8") as file:
                file.write(Processed(p).infotext(p))
        sd_samplers_common.sample(p)
        image = _draw(p)
        requests.save(p)
    return image, Processed(p).sd_model_hash


def _draw(p):
    """The "image" is a digest of everything that a real one would depend on."""
    model = sd_models.model_data.sd_model
    network.apply_lora(model, p.lora)
    image = hashlib.sha256(model.used_config.encode())
    for name, tensor in model.state_dict().items():
        image.update(f"{name} {tensor.dtype} {tensor.device} {tensor.stride()}".encode() + raw_bytes(tensor))
    if shared.opts.pad_cond_uncond:
        image.update(model.cond_stage_model_empty_prompt)
    return image.hexdigest()
