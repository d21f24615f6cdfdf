defaults: [smollm2_135m, _self_]
name: google/gemma-4-E2B-it
