defaults: [expected_attention_plain, _self_]
scorer: {name: ExpectedAttention, epsilon: 0}  # so the epsilon below is CriticalKV's
allocator: CriticalKV
first_stage_ratio: 0.5
epsilon: 1.0e-4
use_vnorm: false
