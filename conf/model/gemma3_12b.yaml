defaults: [smollm2_135m, _self_]
name: google/gemma-3-12b-it
