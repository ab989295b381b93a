"""The check of a user's machine, behind `warmload doctor` and the tab's button."""
