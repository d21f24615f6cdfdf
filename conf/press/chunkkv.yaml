defaults: [snapkv, _self_]
allocator: ChunkKV
chunk_length: 20
