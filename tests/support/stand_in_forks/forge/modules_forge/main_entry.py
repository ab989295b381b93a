from pathlib import Path

from modules import processing, sd_models, shared

module_list = {}


def checkpoint_change(name):
    if sd_models.checkpoint_aliases[name] is not sd_models.checkpoint_aliases.get(shared.opts.sd_model_checkpoint):
        shared.opts.set("sd_model_checkpoint", name)
        shared.opts.save(shared.config_filename)
        refresh_model_loading_parameters()


def refresh_model_loading_parameters(*, refresh=True):
    if not refresh:
        return
    sd_models.model_data.forge_loading_parameters = {
        "checkpoint_info": sd_models.select_checkpoint(),
        "additional_modules": shared.opts.forge_additional_modules,
        "unet_storage_dtype": shared.opts.forge_unet_storage_dtype,
    }
    processing.need_global_unload = True


def find_files_with_extensions(base_path, extensions):
    return {path.name: str(path) for path in Path(base_path).rglob("*") if path.name.endswith(tuple(extensions))}
