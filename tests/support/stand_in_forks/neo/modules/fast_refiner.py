import torch
from modules import gguf, layers, sd_models, sd_samplers_common


@torch.inference_mode()
def load_over(filename, **options):
    from backend.state_dict import load_state_dict
    from backend.utils import load_torch_file

    patcher = sd_models.model_data.sd_model.forge_objects.unet
    patcher.unpatch_model(patcher.offload_device)
    read = load_torch_file(filename, **options)
    sd = layers.take(read[0] if options.get("return_metadata") else read, layers.UNET)
    sd_samplers_common.ORIGINAL_CHECKPOINT = sd_models.model_data.sd_model.sd_checkpoint_info.filename
    load_state_dict(patcher.model.diffusion_model, sd)
    patcher.model.gguf_baked = False
    gguf.bake(patcher.model)
