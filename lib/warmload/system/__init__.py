"""Memory, drives and files, as the operating system has them."""
