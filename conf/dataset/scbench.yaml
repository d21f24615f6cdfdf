# SCBench: conversations of several turns about one long context.
name: scbench
tasks: null  # null: all 12, such as scbench_kv
limit: null  # conversations per task
fraction: null  # of each task's conversations
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of microsoft/SCBench; null: download it
revision: null  # a commit of the Hub repository
