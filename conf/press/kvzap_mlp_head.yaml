scorer: KVzap
model_type: mlp
checkpoint: null  # a Hub id or a folder; null: the one published for the model
