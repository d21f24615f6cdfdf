scorer: Leverage
sketch_dimension: 48
seed: null  # null: the run's
