defaults: [decoding_knorm, _self_]
while_decoding: {name: CAM}
merge_budget: 32
seed: null  # null: the run's
