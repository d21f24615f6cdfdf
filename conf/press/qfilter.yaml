scorer: QFilter
checkpoint: null  # a Hub id or a folder; null: the one published for the model
