defaults: [kvcompose, _self_]
structured: false
