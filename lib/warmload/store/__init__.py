"""The RAM cache and the staged copies."""
