# Your own rows, from JSON Lines, JSON, CSV, TSV or Parquet.
name: file
path: null
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # contains, contains_all, exact_match, f1, rouge_l, boxed; none for rows without answers
format: null  # null: from the extension
encoding: utf-8
columns:
  context: context
  question: question
  answer: answer
  task: task  # this and the next two are optional
  answer_prefix: answer_prefix
  max_new_tokens: max_new_tokens
