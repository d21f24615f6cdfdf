defaults: [smollm2_135m, _self_]
name: mistralai/Ministral-3-8B-Instruct-2512
