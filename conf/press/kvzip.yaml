scorer: KVzip
allocator: Global
n_sink: 4
chunk_size: 2048
layerwise: false
kvzip_plus_normalization: false
