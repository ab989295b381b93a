"""Loads safetensors checkpoints as fast as the hardware allows."""

from .api import WarmCache, load_file, load_into
from .common.errors import CheckpointError
from .loader.staging import Staging
from .timing.report import LoadReport, Phase

__version__ = "0.2.0"
__all__ = ["CheckpointError", "LoadReport", "Phase", "Staging", "WarmCache", "load_file", "load_into"]
