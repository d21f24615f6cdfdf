# LooGLE: many questions about each long document.
name: loogle
tasks: null  # null: shortdep_qa, shortdep_cloze, longdep_qa, longdep_summarization
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # auto: the benchmark's own
path: null  # a folder with a copy of simonjegou/loogle; null: download it
revision: null  # a commit of the Hub repository
