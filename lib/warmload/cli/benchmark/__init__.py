"""The cases that `warmload bench` and `warmload doctor` time."""
