defaults: [snapkv, _self_]
allocator: CriticalKV
first_stage_ratio: 0.5
epsilon: 1.0e-4
