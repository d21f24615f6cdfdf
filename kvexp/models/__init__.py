"""Finding and loading a model, what its layers are, its prompts, and the seam to transformers."""
