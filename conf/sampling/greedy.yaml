temperature: 0.0  # 0 takes the likeliest token
top_p: 1.0
top_k: null
