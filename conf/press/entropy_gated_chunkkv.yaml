defaults: [snapkv, _self_]
allocator: EntropyGatedChunkKV
chunk_length: 10
low_entropy_chunk_length: 4
