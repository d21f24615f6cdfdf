defaults: [expected_attention_plain, _self_]
allocator: AdaKV
alpha_safeguard: 0.2
epsilon: 0.01
