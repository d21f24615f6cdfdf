# LongBench v2: multiple choice, also scored by difficulty and length.
name: longbench_v2
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of simonjegou/LongBench-v2; null: download it
revision: null  # a commit of the Hub repository
