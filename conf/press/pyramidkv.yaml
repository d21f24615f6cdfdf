defaults: [snapkv, _self_]
allocator: Pyramid
beta: 20
