defaults: [kivi4, _self_]
name: kivi2
key_bits: 2
value_bits: 2
