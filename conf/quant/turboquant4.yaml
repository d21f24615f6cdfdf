name: turboquant4
quantiser: TurboQuant
key_bits: 4
value_bits: 4
residual: 0
exact_layers: 2  # at each end of the model
