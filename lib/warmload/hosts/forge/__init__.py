"""The loader for Forge and Forge Neo."""
