defaults: [cam_knorm, _self_]
while_decoding: {scorer: StreamingLLM}
n_sink: 4
