"""Keeping weights in RAM between loads."""
