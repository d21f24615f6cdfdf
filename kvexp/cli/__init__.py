"""The command line, and the only part that knows Hydra."""
