scorer: AttentionRMS
allocator: TopK  # Global lets heads compete for the budget
transform: AttentionMatching
chunk_size: 2048  # of the replay
max_queries: 50000  # for each KV head
ridge: 1.0e-4
