"""The host behind `warmload ui`."""
