# LongBench-E: 13 tasks of LongBench, also scored by length.
name: longbench_e
tasks: null  # null: all 13, such as qasper_e
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of Xnhyacinth/LongBench; null: download it
revision: null  # a commit of the Hub repository
