"""The adapter for reForge."""
