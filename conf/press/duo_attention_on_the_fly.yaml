scorer: DuoAttentionOnTheFly
allocator: StreamingHeads
head_compression_ratio: null  # null: the ratio
sink_size: 128
recent_size: 256
dataset_name: kmfoda/booksum  # a Hub id or a folder, with a train split and the column chapter
num_samples: 50
