defaults: [snapkv, _self_]
allocator: PerLayer
compression_ratios: []  # one for each layer, or one for all
