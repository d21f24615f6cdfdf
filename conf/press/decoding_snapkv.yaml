defaults: [decoding_knorm, _self_]
while_decoding: {scorer: SnapKV}
window_size: 64
kernel_size: 5
