defaults: [keydiff, _self_]
allocator: Block
block_size: 128
