defaults: [decoding_snapkv, _self_]
while_decoding: {allocator: AdaKV}
alpha_safeguard: 0.2
