scorer: Cap
tau: 5.0
n_sink: 4
n_future_positions: 512
epsilon: 1.0e-6
