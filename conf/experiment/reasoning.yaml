# @package _global_
# Eviction while reasoning, as papers measure it on AIME. decoding_random with a protected prompt is the control.
grid:
  common:
    model: qwen3_8b
    dataset: aime25
    thinking: true
    sampling: reasoning
    samples: 8
    max_new_tokens: 32768
  products:
    - press: no_press, decoding_random, decoding_rkv
      press.target_size: 1024, 2048, 4096
      press.protect_prompt: true
    - press: decoding_snapkv, decoding_knorm
      press.target_size: 1024, 2048, 4096
      press.compression_interval: 128
      press.protect_prompt: true
