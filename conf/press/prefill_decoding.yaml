defaults: [snapkv, decoding_knorm, _self_]
