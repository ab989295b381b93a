"""What each web UI is. Nothing here imports a web UI's modules."""

from dataclasses import dataclass, field

from ..manager.roles import CONTROLNET, LORA, UPSCALER, VAE
from ..timing.job_verdicts import Advice
from .forks.patchers import COMFY_PATCHER, FORGE_PATCHER, Patcher
from .webui.seams import PRESENT, Seams


@dataclass(frozen=True, eq=False)
class HostSpec:
    """One web UI: how to recognise it, what Warmload relies on in it, and which code serves it."""

    name: str  # For messages.
    detected_by: tuple[str, ...]  # Names, as "module:attribute", that must all exist in modules that it has imported.
    loader: str  # "module:name" in this package, of what makes its `Loader` from the `Adapter`.
    seams: Seams  # If one differs, the web UI loads by itself.
    reuse_seams: Seams = field(default_factory=dict)  # If one differs, a fork builds each model anew.
    patcher: Patcher | None = None  # How a fork applies LoRAs.
    patcher_module: str | None = None
    memory_manager: str | None = None  # The module with which a fork moves weights to the GPU.
    extensions: tuple[str, ...] = (".safetensors", ".ckpt")  # Of the files that it lists as checkpoints.
    dropdown: str = "#setting_sd_model_checkpoint"
    dropdown_is_sorted: bool = False  # Although the web UI's own list is in no order.
    pairs_vaes_by_name: bool = True
    copies_whole_controlnets: bool = False  # Forge's linear layers keep the tensors of the mapped file.
    keeps_loras_across_switches: bool = True
    retitles_selection: bool = False  # It writes the hash into the name of the selected checkpoint.
    advice: Advice = field(default_factory=Advice)


_FOLDER_FLAGS = {LORA: "--lora-dir", CONTROLNET: "--controlnet-dir", UPSCALER: "--esrgan-models-path", VAE: "--vae-dir"}
_ONLINE_LORAS = 'With a quantised model, set "Diffusion in Low Bits" to "Automatic (fp16 LoRA)", which merges nothing.'

A1111 = HostSpec(
    name="A1111",
    detected_by=(),
    loader="a1111.loader:A1111Loader",
    seams={
        "modules.sd_models": {
            "reload_model_weights": "sd_model, info, forced_reload",
            "load_model": "checkpoint_info, already_loaded_state_dict",
            "load_model_weights": "model, checkpoint_info, state_dict, timer",
            "get_checkpoint_state_dict": "checkpoint_info, timer",
            "get_state_dict_from_checkpoint": "pl_sd",
            "read_state_dict": "checkpoint_file, print_global_state, map_location",
            "set_model_type": "model, state_dict",
            "check_fp8": "model",
            "model_target_device": "m",
            "send_model_to_cpu": "m",
            "send_model_to_trash": "m",
            "get_empty_cond": "sd_model",
        },
        "modules.sd_models_config": {
            "find_checkpoint_config": "state_dict, info",
            "guess_model_config_from_state_dict": "sd, filename",
            "is_using_v_parameterization_for_sd2": "state_dict",
        },
        "modules.sd_vae": {
            "store_base_vae": "model",
            "load_vae_dict": "filename, map_location",
            "resolve_vae": "checkpoint_file",
            "reload_vae_weights": "sd_model, ...",
        },
        "modules.scripts": {"ScriptRunner.before_process": "self, p", "ScriptRunner.ordered_scripts": "self, ..."},
        "modules.hashes": {"sha256": "filename, title, use_addnet_hash"},
        "modules.processing": {"process_images_inner": "p"},
    },
    retitles_selection=True,
    advice=Advice(
        _FOLDER_FLAGS,
        on_merging='Or tick "Lora/Networks: use old method" under Compatibility in Settings, which merges nothing.',
    ),
)

_FORGE_LOADER_SEAMS: Seams = {
    "modules.sd_models": {"forge_model_reload": "", "gc": PRESENT},
    "modules.processing": {"apply_circular_forge": PRESENT},
    "backend.loader": {
        "forge_loader": "sd, additional_state_dicts",
        "split_state_dict": "...",
        "load_huggingface_component": "guess, component_name, lib_name, cls_name, repo_path, state_dict",
    },
}

_COMFY_PATCHER_SEAMS = {
    "ModelPatcher.patch_model": "self, device_to, ...",
    "ModelPatcher.unpatch_model": "self, device_to, unpatch_weights",
}

FORGE = HostSpec(
    name="Forge",
    detected_by=("modules.sd_models:forge_model_reload",),  # An unknown fork's seams decide how much help it gets.
    loader="forge.loader:ForgeLoader",
    seams={
        "modules.sd_models": {"forge_model_reload": "...", "forge_loader": PRESENT, "FakeInitialModel": PRESENT},
        "modules.processing": {"forge_model_reload": PRESENT},
        "backend.utils": {"load_torch_file": "ckpt, ..."},
        "backend.loader": {"load_torch_file": PRESENT, "forge_loader": "sd, ..."},
    },
    reuse_seams={
        **_FORGE_LOADER_SEAMS,
        "backend.memory_management": {
            "current_loaded_models": PRESENT,
            "unload_all_models": "",
            "LoadedModel.model_unload": "self, avoid_model_moving",
        },
        "backend.patcher.base": {"ModelPatcher.forge_unpatch_model": "self, target_device"},
        "backend.patcher.lora": {"LoraLoader.refresh": "self, lora_patches, offload_device, force_refresh"},
    },
    patcher=FORGE_PATCHER,
    patcher_module="backend.patcher.base",
    memory_manager="backend.memory_management",
    extensions=(".safetensors", ".ckpt", ".gguf"),
    dropdown=".model_selection",
    pairs_vaes_by_name=False,  # It still has the function, but never calls it.
    advice=Advice(
        _FOLDER_FLAGS,
        on_merging=_ONLINE_LORAS,
        on_moving='Raise "GPU Weights (MB)" at the top of the page, and start without --always-offload-from-vram.',
    ),
)

NEO = HostSpec(
    name="Forge Neo",
    detected_by=(*FORGE.detected_by, "backend.memory_management:cleanup_models_gc"),
    loader="forge.neo:make_loader",
    seams=FORGE.seams,
    reuse_seams={
        **_FORGE_LOADER_SEAMS,
        "backend.args": {"dynamic_args": PRESENT},
        "backend.patcher.base": _COMFY_PATCHER_SEAMS,
        "modules.sd_vae": {"_load_vae_dict": "model, ..."},
    },
    patcher=COMFY_PATCHER,
    patcher_module=FORGE.patcher_module,
    memory_manager=FORGE.memory_manager,
    extensions=FORGE.extensions,
    dropdown_is_sorted=True,
    copies_whole_controlnets=True,
    keeps_loras_across_switches=False,
    pairs_vaes_by_name=False,
    advice=Advice(
        _FOLDER_FLAGS | {LORA: "--lora-dirs", CONTROLNET: "--controlnet-dirs", VAE: "--vae-dirs"},
        on_merging=_ONLINE_LORAS,
        on_moving="Start with a lower --reserve-vram, and without --disable-smart-memory, --lowvram and --novram.",
    ),
)

REFORGE = HostSpec(
    name="reForge",
    detected_by=("modules.sd_models:forge_loader.load_model_for_a1111",),
    loader="reforge.loader:ReforgeLoader",
    seams={
        "modules.sd_models": {
            "load_model": "checkpoint_info, already_loaded_state_dict, forced_reload",
            "get_checkpoint_state_dict": "checkpoint_info, timer",
            "get_state_dict_from_checkpoint": "pl_sd",
            "read_state_dict": "checkpoint_file, print_global_state, map_location",
        },
        "modules.sd_models_config": {"is_using_v_parameterization_for_sd2": "state_dict"},
        "modules.sd_vae": {"load_vae": "model, ...", "deepcopy": PRESENT},
        "modules_forge.forge_loader": {"load_model_for_a1111": "timer, checkpoint_info, state_dict"},
        "modules_forge.main_thread": {"run_and_wait_result": "func, ..."},
        "ldm_patched.modules.model_detection": {},
        "ldm_patched.modules.utils": {"load_torch_file": PRESENT},
    },
    reuse_seams={
        "modules.sd_models": {"force_memory_deallocation": "", "unload_first_loaded_model": "", "gc": PRESENT},
        "modules.processing": {"apply_circular_forge": PRESENT},
        "modules_forge.forge_loader": {"find_checkpoint_config": PRESENT, "load_state_dict_guess_config": "sd, ..."},
        "ldm_patched.modules.model_detection": {"model_config_from_unet": "state_dict, unet_key_prefix, ..."},
        "ldm_patched.modules.model_patcher": _COMFY_PATCHER_SEAMS,
        "ldm_patched.modules.model_management": {"unet_dtype": "device, model_params, supported_dtypes, weight_dtype"},
    },
    patcher=COMFY_PATCHER,
    patcher_module="ldm_patched.modules.model_patcher",
    memory_manager="ldm_patched.modules.model_management",
    copies_whole_controlnets=True,
    advice=Advice(
        _FOLDER_FLAGS,
        on_merging="A model that leaves VRAM loses them too, which --always-high-vram prevents if it fits.",
        on_moving="Start with a lower --reserve-vram, and without --always-offload-from-vram and --always-low-vram.",
    ),
)

# The first that is detected counts. Forks keep their parents' names as dead stubs, so each comes before its parent.
SPECS = (NEO, FORGE, REFORGE, A1111)
