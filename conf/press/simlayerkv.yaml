scorer: SimLayerKV
allocator: {name: Threshold, threshold: 0, sliding_window_size: 0}
lazy_threshold: 0.9  # suggested: 0.9 for Llama 3, 0.85 for Qwen, 0.8 for Mistral
n_last: 1
n_recent: 1024
n_initial: 4
