defaults: [kvzap_mlp_head, _self_]
allocator: AdaKV
alpha_safeguard: 0.2
