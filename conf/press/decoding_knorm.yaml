while_decoding: {name: Decoding, scorer: Knorm, allocator: TopK}
compression_interval: 512
target_size: 2048
target_compression_ratio: null  # of all tokens seen; overrides target_size
hidden_states_buffer_size: 256
protect_prompt: false  # keep the context and the question, as far as the budget goes
n_recent: 0  # protect the latest tokens, whatever the scorer
