from pathlib import Path

import safetensors.torch
import torch
from modules import devices, network, script_callbacks, sd_models_config, sd_vae, shared
from modules.checkpoints import (  # noqa: F401
    CheckpointInfo,
    SkipWritingToConfig,
    checkpoint_aliases,
    checkpoints_list,
    get_closet_checkpoint_match,
    select_checkpoint,
)
from modules.timer import Timer
from support.files import raw_bytes

checkpoints_loaded = {}
files_read = []


class ModelData:
    def __init__(self):
        self.sd_model, self.loaded_sd_models = None, []

    def set_sd_model(self, model):
        others = [other for other in self.loaded_sd_models if other is not model]
        self.sd_model, self.loaded_sd_models[:] = model, [model, *others][: shared.opts.sd_checkpoints_limit]


model_data = ModelData()


def get_state_dict_from_checkpoint(pl_sd):
    return {key.replace(".old_spelling.", ".text_model."): value for key, value in pl_sd.items()}


def read_state_dict(checkpoint_file, print_global_state=False, map_location=None):
    files_read.append(Path(checkpoint_file).name)
    if checkpoint_file.endswith(".ckpt"):
        return get_state_dict_from_checkpoint(torch.load(checkpoint_file, weights_only=True))
    return get_state_dict_from_checkpoint(safetensors.torch.load(Path(checkpoint_file).read_bytes()))


def get_checkpoint_state_dict(checkpoint_info, timer):
    checkpoint_info.calculate_shorthash()
    return read_state_dict(checkpoint_info.filename)


def set_model_type(model, state_dict):
    model.is_sd2 = model.used_config != "v1"


def check_fp8(model):
    return shared.opts.fp8_storage


def model_target_device(m):
    return devices.cpu if shared.cmd_opts.medvram else devices.device


def send_model_to_cpu(m):
    if m is not None:
        m.to(devices.cpu)


def send_model_to_trash(m):
    m.to("meta")


def get_empty_cond(sd_model):
    return raw_bytes(sd_model.cond_stage_model.wrapped.text_model.bias)


def load_model_weights(model, checkpoint_info, state_dict, timer):
    model_hash = checkpoint_info.calculate_shorthash()
    if devices.fp8:
        model.half()
    if not SkipWritingToConfig.skip:
        shared.opts.data["sd_model_checkpoint"] = checkpoint_info.title
    if state_dict is None:
        state_dict = get_checkpoint_state_dict(checkpoint_info, timer)
    set_model_type(model, state_dict)
    model.load_state_dict(state_dict, strict=False)
    timer.record("apply weights to model")
    _apply_precision(model)
    timer.record("apply half()")
    model.sd_model_hash, model.sd_checkpoint_info = model_hash, checkpoint_info
    model.sd_model_checkpoint = checkpoint_info.filename
    shared.opts.data["sd_checkpoint_hash"] = checkpoint_info.sha256
    sd_vae.load_vae(model)
    timer.record("load VAE")


def _apply_precision(model):
    flags = shared.cmd_opts
    if flags.opt_channelslast:
        model.to(memory_format=torch.channels_last)
    for part in model.children():
        part.float() if flags.no_half or (flags.no_half_vae and part is model.first_stage_model) else part.half()
    model.first_stage_model.to(devices.dtype_vae)
    devices.fp8 = check_fp8(model)
    if devices.fp8:
        model.model.diffusion_model.attn2.to(torch.float8_e4m3fn)


def _materialising(model):
    """As the host's loader does for a new model: what is still on the meta device becomes zeros."""

    def before_loading(layer, *arguments):
        for name, parameter in layer.named_parameters(recurse=False):
            if parameter.is_meta:
                dtype = torch.float32 if shared.cmd_opts.no_half_vae or shared.cmd_opts.no_half else torch.float16
                zeros = torch.zeros(parameter.shape, dtype=dtype, device=model_target_device(model))
                layer.register_parameter(name, torch.nn.Parameter(zeros))

    for layer in model.modules():
        layer._register_load_state_dict_pre_hook(before_loading, with_module=True)
    return model


def _put_in_service(model):
    model.cond_stage_model = network.Hijacked(model.cond_stage_model)
    model.to(model_target_device(model))
    script_callbacks.model_loaded_callback(model)


def load_model(checkpoint_info=None, already_loaded_state_dict=None):
    info, state_dict, timer = checkpoint_info or select_checkpoint(), already_loaded_state_dict, Timer()
    if model_data.sd_model is not None:
        send_model_to_trash(model_data.sd_model)
        model_data.sd_model = None
    if state_dict is None:
        state_dict = get_checkpoint_state_dict(info, timer)
    model = _materialising(network.Model(sd_models_config.find_checkpoint_config(state_dict, info)))
    model.lowvram = shared.cmd_opts.medvram
    timer.record("create model")
    load_model_weights(model, info, state_dict, timer)
    model_data.set_sd_model(model)
    _put_in_service(model)
    model.cond_stage_model_empty_prompt = get_empty_cond(model)
    return model


def _model_for(info):
    """One that is kept loaded, a new one while there is room, or the least recently used."""
    loaded = model_data.loaded_sd_models
    if kept := [model for model in loaded if model.sd_model_checkpoint == info.filename]:
        model_data.set_sd_model(kept[0])
        sd_vae.reload_vae_weights(kept[0])
    elif len(loaded) < shared.opts.sd_checkpoints_limit > 1:
        model_data.sd_model = None
        load_model(info)
    elif loaded:
        model_data.sd_model = loaded.pop()
    return model_data.sd_model


def reload_model_weights(sd_model=None, info=None, forced_reload=False):
    info, model, timer = info or select_checkpoint(), model_data.sd_model, Timer()
    if model is not None:
        is_same = model.sd_model_checkpoint == info.filename
        forced_reload |= check_fp8(model) != devices.fp8
        model = model if is_same else _model_for(info)
        if model.sd_model_checkpoint == info.filename and not forced_reload:
            return model
        previous = model.sd_checkpoint_info
        send_model_to_cpu(model)
        model.cond_stage_model = getattr(model.cond_stage_model, "wrapped", model.cond_stage_model)
    state_dict = get_checkpoint_state_dict(info, timer)
    if model is None or model.used_config != sd_models_config.find_checkpoint_config(state_dict, info):
        return load_model(info, state_dict)
    try:
        load_model_weights(model, info, state_dict, timer)
    except Exception:
        load_model_weights(model, previous, None, timer)
        raise
    finally:
        _put_in_service(model)
    model_data.set_sd_model(model)
    return model
