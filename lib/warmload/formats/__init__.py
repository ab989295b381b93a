"""What a file of weights is, and what is wrong with it."""
