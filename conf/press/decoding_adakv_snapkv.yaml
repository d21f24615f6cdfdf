defaults: [decoding_snapkv, _self_]
decoding: {allocator: AdaKV}
alpha_safeguard: 0.2
