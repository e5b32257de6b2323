"""Cloud storage that reads like RAM."""
