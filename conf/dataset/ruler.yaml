# RULER: 13 needle, tracking, counting and question tasks.
name: ruler
length: 4096  # or 8192, 16384
tasks: null  # null: all 13
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of simonjegou/ruler; null: download it
revision: null  # a commit of the Hub repository
