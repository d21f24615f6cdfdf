scorer: Finch
allocator: ChunkBudgets
transform: KeyRerotation
chunk_length: null
normalize_scores: true
rerotate_keys: true
