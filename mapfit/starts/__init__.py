"""Where the optimiser starts, and when it starts again."""
