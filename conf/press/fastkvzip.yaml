scorer: FastKVzip
allocator: Global
n_sink: 4
window_ratio: 0.02
window_size: 4096  # from 32,000 tokens on
layerwise: false
checkpoint: null  # a Hub id or a folder; null: the one published for the model
