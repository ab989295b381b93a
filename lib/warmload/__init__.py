"""Loads safetensors checkpoints as fast as the hardware allows."""

from .api import load_file, load_into
from .common.errors import CheckpointError
from .loader.staging import Staging
from .store.ram import WarmCache
from .timing.report import LoadReport, Phase

__version__ = "0.1.0"
__all__ = ["CheckpointError", "LoadReport", "Phase", "Staging", "WarmCache", "load_file", "load_into"]
