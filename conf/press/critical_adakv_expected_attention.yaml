defaults: [critical_expected_attention, _self_]
allocator: CriticalAdaKV
alpha_safeguard: 0.2
