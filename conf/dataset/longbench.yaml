# LongBench: questions, summaries, few-shot learning and code.
name: longbench
tasks: null  # null: the 16 English and code tasks
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of Xnhyacinth/LongBench; null: download it
revision: null  # a commit of the Hub repository
