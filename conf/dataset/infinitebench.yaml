# InfiniteBench: contexts of about 100,000 tokens.
name: infinitebench
tasks: null  # null: all 12
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of MaxJeblick/InfiniteBench; null: download it
revision: null  # a commit of the Hub repository
