defaults: [decoding_knorm, _self_]
while_decoding: {scorer: Random}
compression_interval: 64
protect_prompt: true
n_recent: 64
seed: null  # null: the run's
