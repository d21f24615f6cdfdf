defaults: [int8, _self_]
name: int4
key_bits: 4
value_bits: 4
