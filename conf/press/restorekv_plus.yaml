defaults: [restorekv, _self_]
kvzip_plus_normalization: true
