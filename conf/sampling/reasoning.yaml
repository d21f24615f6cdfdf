# The usual setting of papers on eviction while reasoning.
temperature: 0.6
top_p: 0.95
top_k: null
