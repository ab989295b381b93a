"""The loader for AUTOMATIC1111's web UI, version 1.10."""
