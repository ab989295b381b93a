"""The models folders."""
