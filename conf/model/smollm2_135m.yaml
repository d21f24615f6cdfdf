name: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id or a folder
revision: null
dtype: auto  # float32 on a CPU, the checkpoint's type on a GPU
device: auto
device_map: null  # auto: spread a model that is too large for one GPU
chat_template: true  # false feeds the text bare, for base models
config: {}  # overrides for the model's config.json
check: true  # hold a short run against the stock model when it loads
