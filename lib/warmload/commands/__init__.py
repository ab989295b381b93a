"""One module for each command of the `warmload` program."""
