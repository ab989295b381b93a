"""Units, errors, logging and state files."""
