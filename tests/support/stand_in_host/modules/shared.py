import sys
from types import SimpleNamespace

from modules import errors
from modules.shared_state import State


class OptionInfo:
    def __init__(self, default, label, section, onchange):
        self.default, self.section, self.onchange = default, section, onchange

    def info(self, text):
        return self


class Options:
    def __init__(self):
        self.labels, self.handlers = {}, {}
        self.data = {
            "sd_checkpoints_limit": 1,
            "CLIP_stop_at_last_layers": 1,
            "pad_cond_uncond": False,
            "fp8_storage": False,
            "sd_vae": None,
            "disable_mmap_load_safetensors": True,
            "add_model_hash_to_info": True,
            "samples_filename_pattern": "image",
        }

    def __getattr__(self, name):
        return self.data[name]

    @property
    def data_labels(self):
        return {name: SimpleNamespace(onchange=self.handlers.get(name)) for name in self.data} | self.labels

    def set(self, key, value, run_callbacks=True):
        before, self.data[key] = self.data.get(key), value
        if not run_callbacks:
            return
        try:
            if value != before and key in self.handlers:
                self.handlers[key]()
            elif value != before and key in self.labels:
                self.labels[key].onchange()
        except Exception as error:
            errors.display(error, f"changing setting {key} to {value}")
            self.data[key] = before

    def save(self, filename):
        self.saved = dict(self.data)

    def add_option(self, name, option):
        self.labels[name] = option


opts = Options()
cmd_opts = SimpleNamespace(
    no_half=False,
    no_half_vae=False,
    no_hashing=False,
    upcast_sampling=False,
    medvram=False,
    opt_channelslast=False,
    api_auth=None,
    freeze_settings=False,
)
state = State()
weight_load_location = "cpu"
config_filename = "config.json"


def __getattr__(name):
    if name != "sd_model":
        raise AttributeError(name)
    return sys.modules["modules.sd_models"].model_data.sd_model
