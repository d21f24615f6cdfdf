# @package _global_
# The grid of kvpress's leaderboard. For model=llama3_1_8b, add press.threshold=-6,-7,-8,-9.
grid:
  common:
    model: qwen3_8b
    dataset: ruler
    dataset.length: 4096
    ratio: 0.25, 0.5, 0.75, 0.875
  products:
    - press: >-
        no_press, random, knorm, snapkv, expected_attention, streaming_llm, tova, observed_attention, qfilter,
        pyramidkv, lagkv, keydiff, adakv_compactor, cur, kvzip
    - press: duo_attention, duo_attention_on_the_fly  # the first is skipped for a model with no published pattern
    - press: kvzap_linear, kvzap_mlp
      press.threshold: -3, -4, -5, -6
    - press: snapkv, adakv_snapkv, finch, chunkkv
      query_aware: true
