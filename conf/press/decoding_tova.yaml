defaults: [decoding_knorm, _self_]
decoding: {scorer: TOVA}
