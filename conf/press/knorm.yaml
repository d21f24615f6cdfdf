scorer: Knorm
