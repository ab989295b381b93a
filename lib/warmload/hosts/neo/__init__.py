"""The adapter for Forge Neo, which is Forge's with a few differences."""
