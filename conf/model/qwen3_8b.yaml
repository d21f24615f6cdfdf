defaults: [smollm2_135m, _self_]
name: Qwen/Qwen3-8B
