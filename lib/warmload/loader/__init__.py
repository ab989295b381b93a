"""The plan of a load, its run, and the reads in the background."""
