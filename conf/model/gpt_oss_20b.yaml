defaults: [smollm2_135m, _self_]
name: openai/gpt-oss-20b
