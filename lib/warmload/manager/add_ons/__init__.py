"""The files that a job uses beside its checkpoint: LoRAs, ControlNets, upscalers, VAEs and text encoders."""
