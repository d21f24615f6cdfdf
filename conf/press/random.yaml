scorer: Random
seed: null  # null: the run's
