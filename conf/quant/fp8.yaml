name: fp8
quantiser: FP8
calibrated: true  # a scale for each layer's keys and for its values, from the context; false: 1
residual: 0
exact_layers: 0
