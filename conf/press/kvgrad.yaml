scorer: KVgrad
allocator: Global
n_sink: 4
chunk_size: 512
layerwise: false
