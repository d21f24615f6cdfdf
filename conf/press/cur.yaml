scorer: CUR
num_sinks: 4
leverage_type: kv_product  # or key, value, kv_avg
use_random_leverage: false
use_local_approximation: true
local_window_size: 16
seed: null  # null: the run's
