scorer: NonCausalAttn
chunk_size: 256
