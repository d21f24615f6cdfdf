scorer: SnapKV
allocator: {name: Cascade, then: [Knorm]}
compression_ratios: null  # one for each scorer; null: equal ones that make the ratio
