defaults: [decoding_knorm, _self_]
decoding: {scorer: StreamingLLM}
n_sink: 4
