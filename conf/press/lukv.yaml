defaults: [expected_attention_plain, _self_]
allocator: LUKV
epsilon: 0.02
sink: 4
window: 1
checkpoint: null  # a folder with one .npy table; null: the one published for the model
