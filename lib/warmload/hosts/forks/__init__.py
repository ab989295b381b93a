"""What Forge, reForge and Neo have in common."""
