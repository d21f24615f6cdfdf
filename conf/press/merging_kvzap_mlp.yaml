defaults: [kvzap_mlp_head, _self_]
transform: Merging
similarity_threshold: 0.0
merge_fraction: 1.0
