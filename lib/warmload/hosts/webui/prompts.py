"""The web UI's cache of encoded prompts."""

from modules import processing


def forget_cached_prompts() -> None:
    """They are keyed on the names of the checkpoint and the LoRAs, which outlive a change of their files."""
    request = getattr(processing, "StableDiffusionProcessingTxt2Img", None)
    for name in ("cached_c", "cached_uc", "cached_hr_c", "cached_hr_uc"):
        if cached := getattr(request, name, None):
            cached[0] = None
