defaults: [knorm, _self_]
transform: KeyRerotation
