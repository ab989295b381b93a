"""A small imitation of A1111 1.10: its seams, its order of steps and its traps. It proves nothing about A1111."""
