defaults: [critical_snapkv, _self_]
allocator: CriticalAdaKV
alpha_safeguard: 0.2
