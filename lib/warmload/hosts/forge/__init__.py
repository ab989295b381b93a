"""The adapter for Forge."""
