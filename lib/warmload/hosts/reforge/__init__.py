"""The loader for reForge."""
