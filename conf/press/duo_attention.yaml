scorer: DuoAttention
allocator: StreamingHeads
head_compression_ratio: null  # null: the ratio
sink_size: null  # null: the checkpoint's
recent_size: null
checkpoint: null  # a Hub id or a folder; null: the one published for the model
