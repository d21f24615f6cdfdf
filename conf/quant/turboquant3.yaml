defaults: [turboquant4, _self_]
name: turboquant3
key_bits: 3
value_bits: 3
