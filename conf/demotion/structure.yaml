# @package press
structure_demotion: 0.25
structure_min_repeats: 4
structure_joiners: false
