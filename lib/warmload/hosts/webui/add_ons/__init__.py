"""Add-ons in a web UI: where it keeps them, which a request names, and its readers."""
