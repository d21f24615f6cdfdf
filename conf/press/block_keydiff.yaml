defaults: [keydiff, _self_]
allocator: BlockByBlock
block_size: 128
