"""Plans a grid, computes what the store lacks, and publishes it."""
