# MATH-500: problems with long solutions, for presses that act while decoding.
name: math500
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of alessiodevoto/math500; null: download it
revision: null  # a commit of the Hub repository
