defaults: [smollm2_135m, _self_]
name: mistralai/Mistral-7B-Instruct-v0.3
