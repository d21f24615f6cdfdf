defaults: [kvzip, _self_]
transform: RestoreKV
checkpoint: null  # a Hub id or a folder; null: the one published for the model
