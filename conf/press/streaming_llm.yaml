scorer: StreamingLLM
n_sink: 4
