"""Where a load's time went."""
