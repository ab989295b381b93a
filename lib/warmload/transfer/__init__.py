"""Moving bytes from a source into tensors."""
