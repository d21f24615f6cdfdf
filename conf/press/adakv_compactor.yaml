defaults: [compactor, _self_]
allocator: AdaKV
alpha_safeguard: 0.2
