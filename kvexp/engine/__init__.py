"""The model and its cache: prefill, replay and batched decoding. Knows nothing of presses."""
