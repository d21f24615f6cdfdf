# Contexts of 1 to 64 tokens, for sweeping the budget floors. Needs no download.
name: short
tasks: null  # null: tokens_1, tokens_2, tokens_3, tokens_4, tokens_5, tokens_8, tokens_16, tokens_32, tokens_64
limit: null  # rows per task, of 2
fraction: null
