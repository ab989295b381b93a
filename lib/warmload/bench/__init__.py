"""Timing loads beside safetensors and the limits of the hardware."""
