defaults: [snapkv, _self_]
transform: {name: ThinK, window_size: 32}
key_channel_compression_ratio: null  # null: the ratio
