defaults: [decoding_knorm, _self_]
while_decoding: {scorer: RKV}
compression_interval: 128
hidden_states_buffer_size: 7  # with the current pass, the window
window_size: 8
kernel_size: 7
mix_lambda: 0.1  # the weight of attention; the rest goes to redundancy
similarity_threshold: 0.5
