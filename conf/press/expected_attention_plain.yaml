scorer: ExpectedAttention
n_sink: 4
n_future_positions: 512
use_covariance: true
use_vnorm: true
epsilon: 0.0
