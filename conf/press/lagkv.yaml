scorer: LagKV
n_sink: 4
lag_size: 128
cross_scoring: false
