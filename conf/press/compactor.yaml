scorer: Compactor
sink_size_start: 8
sink_size_end: 4
chunk_size: 256
sketch_dimension: 48
blending: null  # null: the ratio
seed: null  # null: the run's
