defaults: [kvzap_mlp_head, _self_]
allocator: Threshold
while_decoding: {name: Threshold, scorer: KVzap}
threshold: -4.0  # the paper takes -3 to -6 for Qwen3-8B, -6 to -9 for Llama-3.1-8B-Instruct
sliding_window_size: 128
decoding: false
