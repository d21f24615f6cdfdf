# Your own rows, from JSON Lines, JSON, CSV, TSV, Parquet or Excel, gzipped or not.
name: file
path: null
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # match, contains, contains_all, exact_match, f1, rouge_l, boxed, last_number, perplexity, none, or module.function
format: null  # null: from the extension
sheet: null  # of a workbook; null: the only one with rows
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
