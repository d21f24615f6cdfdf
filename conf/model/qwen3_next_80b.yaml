defaults: [smollm2_135m, _self_]
name: Qwen/Qwen3-Next-80B-A3B-Instruct
