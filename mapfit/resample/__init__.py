"""Many fits of one model: the bootstrap and coverage studies."""
