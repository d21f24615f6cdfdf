name: int8
quantiser: Integers
key_bits: 8
value_bits: 8
group_size: 32  # channels of one token
residual: 0
exact_layers: 0
