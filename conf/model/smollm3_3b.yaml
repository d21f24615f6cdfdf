defaults: [smollm2_135m, _self_]
name: HuggingFaceTB/SmolLM3-3B
