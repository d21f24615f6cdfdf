defaults: [expected_attention_plain, _self_]
allocator: CriticalKV
first_stage_ratio: 0.5
epsilon: 1.0e-4
use_vnorm: false  # so the scorer makes no use of epsilon
