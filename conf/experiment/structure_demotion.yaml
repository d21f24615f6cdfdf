# @package _global_
# RestoreKV+ with and without structure demotion, in the setting of the method's published result.
grid:
  common:  # to every product. Values are written as on the command line
    model: qwen3_8b
    dataset: ruler
    dataset.length: 4096
  products:  # the grid is their union
    - press: restorekv_plus
      ratio: 0.9375
      press.structure_demotion: 0, 0.25
