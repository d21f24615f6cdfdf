defaults: [knorm, _self_]
allocator: Chunk
chunk_length: 1024
