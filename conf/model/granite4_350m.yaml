defaults: [smollm2_135m, _self_]
name: ibm-granite/granite-4.0-350m
