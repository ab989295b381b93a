import os

from ldm_patched.modules import model_management
from modules import layers, paths, requests, sd_models, sd_samplers_common
from modules.requests import Processed, StableDiffusionProcessing  # noqa: F401


def apply_circular_forge(model, tiling_enabled):
    model.tiling_enabled = tiling_enabled


def create_infotext(p):
    return requests.describe(p)


def process_images(p):
    sd_models.load_model()
    return process_images_inner(p)


def process_images_inner(p):
    image = None
    for batch in requests.batches(p):
        if batch == 0:
            with open(os.path.join(paths.data_path, "params.txt"), "w", encoding="utf8") as file:
                file.write(Processed(p).infotext(p))
        sd_samplers_common.sample(p)
        image = layers.draw(sd_models.model_data.sd_model, p.lora, model_management.load_models_gpu)
        requests.save(p)
    return image, Processed(p).sd_model_hash
