"""Copies of slow checkpoints in a fast folder."""
