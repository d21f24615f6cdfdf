defaults: [cam_knorm, _self_]
while_decoding: {scorer: TOVA}
