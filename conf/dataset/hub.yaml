# Any dataset on the Hugging Face Hub, or a local folder in that layout.
name: hub
path: null  # owner/name, or a folder
subset: null
split: test
revision: null
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # match, contains, contains_all, exact_match, f1, rouge_l, boxed, last_number, perplexity, none, or module.function
layout: auto  # plain: do not recognise published layouts, such as SQuAD's or chat messages
each: null  # the path to a nested list with one row for each element; null: found from the columns
encoding: utf-8
quotes: null  # false: in CSV and TSV, double quotes are plain text
columns:
  context: context  # null: the rows have none
  question: question  # the same
  answer: answer
  task: task  # this and the rest are optional
  system: system
  answer_prefix: answer_prefix
  max_new_tokens: max_new_tokens
