scorer: ObservedAttention
