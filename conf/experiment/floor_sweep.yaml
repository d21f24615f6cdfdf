# @package _global_
# Every press that downloads nothing, on contexts of 1 to 64 tokens. The report shows where floors activated.
grid:
  common:
    model.chat_template: false
    dataset: short
    ratio: 0.5, 0.95, 0.99
  products:
    - press: >-
        no_press, adakv_compactor, adakv_snapkv, block_keydiff, cap, chunk_knorm, chunkkv, compactor, composed,
        critical_adakv_expected_attention, critical_adakv_snapkv, critical_expected_attention, critical_snapkv, cur,
        entropy_gated_chunkkv, expected_attention, expected_attention_plain, finch, keydiff, knorm, kvcompose,
        kvcompose_unstructured, kvgrad, kvzip, kvzip_plus, lagkv, leverage, merging_expected_attention, merging_knorm,
        merging_snapkv, non_causal_attn, observed_attention, pyramidkv, random, rerotated_knorm, snap_think, snapkv,
        streaming_llm, think, tova, attention_matching
    - press: per_layer_snapkv
      press.compression_ratios: [0.99]
    - press: simlayerkv
      press.n_recent: 4
    - press: >-
        cam_knorm, cam_streaming_llm, cam_tova, decoding_adakv_expected_attention_e2, decoding_adakv_snapkv,
        decoding_keydiff, decoding_knorm, decoding_random, decoding_rkv, decoding_snapkv, decoding_streaming_llm,
        decoding_tova, prefill_decoding
      press.compression_interval: 2
      press.target_compression_ratio: 0.99
