"""What A1111 and all its forks have in common."""
