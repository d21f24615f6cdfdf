defaults: [kvzap_mlp, _self_]
model_type: linear
