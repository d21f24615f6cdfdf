defaults: [decoding_knorm, _self_]
while_decoding: {scorer: ExpectedAttention, allocator: AdaKV}
alpha_safeguard: 0.2
n_sink: 4
n_future_positions: 512
use_covariance: true
use_vnorm: true
epsilon: 0.01
