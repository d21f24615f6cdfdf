defaults: [smollm2_135m, _self_]
name: allenai/Olmo-3-7B-Instruct
