transform: ThinK
key_channel_compression_ratio: null  # null: the ratio
window_size: 32
