defaults: [decoding_knorm, _self_]
while_decoding: {scorer: QFilter}
checkpoint: null  # a Hub id or a folder; null: the one published for the model
