defaults: [expected_attention_plain, _self_]
scorer: ExpectedAttentionStats
checkpoint: null  # a Hub id or a folder; null: the one published for the model
stats_folder: null  # kvpress's name for checkpoint
dataset_name: kmfoda/booksum  # this and the next two name the published statistics
num_samples: 100
sample_seq_len: 1000
