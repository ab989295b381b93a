"""The cases that `warmload bench` times."""
