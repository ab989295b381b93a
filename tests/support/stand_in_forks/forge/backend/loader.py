import torch
from backend.args import dynamic_args
from backend.patcher.base import ModelPatcher
from backend.utils import load_torch_file
from modules import layers

tokenizers_loaded = []


def split_state_dict(sd, additional_state_dicts=None):
    sd, dynamic_args.metadata = load_torch_file(sd, return_metadata=True)
    guess = layers.Config(sd)
    for filename in additional_state_dicts or []:
        module = load_torch_file(filename)
        prefix = layers.CLIP if "in_proj" in module else layers.VAE
        layers.take(sd, prefix)
        sd |= {prefix + key: tensor for key, tensor in module.items()}
    guess.model_type, guess.ztsnr, guess.huggingface_repo = guess.model_type(sd), "ztsnr" in sd, "stand-in"
    unet, vae = layers.take(sd, layers.UNET), layers.take(sd, layers.VAE)
    return {"unet": unet, "text_encoder": guess.process_clip_state_dict(sd), "vae": vae}, guess


def load_huggingface_component(guess, component_name, lib_name, cls_name, repo_path, state_dict):
    if component_name == "tokenizer":
        tokenizers_loaded.append(repo_path)
        return object()
    if component_name != "unet":
        return layers.build(component_name, state_dict)
    dynamic_args.ops = f"for a width of {guess.unet_config['width']}"
    return layers.build(component_name, state_dict, dynamic_args.storage_dtype or torch.float16)


@torch.inference_mode()
def forge_loader(sd, additional_state_dicts=None):
    try:
        state_dicts, guess = split_state_dict(sd, additional_state_dicts)
    except Exception:
        raise ValueError("unrecognised") from None
    dynamic_args.kontext = "kontext" in str(sd).lower()
    load_huggingface_component(guess, "tokenizer", "library", "tokenizer", "repository", None)
    components = [
        load_huggingface_component(guess, name, "library", name, "repository", state_dict)
        for name, state_dict in state_dicts.items()
    ]
    return layers.Engine(ModelPatcher, guess.model_type, *components)
