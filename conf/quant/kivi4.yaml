name: kivi4
quantiser: KIVI
key_bits: 4
value_bits: 4
group_size: 32  # tokens of one channel of the keys; channels of one token's value
residual: 32
exact_layers: 0
