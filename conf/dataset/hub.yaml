# Any dataset on the Hugging Face Hub, or a local folder in that layout.
name: hub
path: null  # owner/name, or a folder
subset: null
split: test
revision: null
tasks: null
limit: null  # rows per task
fraction: null  # of each task's rows
metric: auto  # contains, contains_all, exact_match, f1, rouge_l, boxed; none for rows without answers
columns:
  context: context
  question: question
  answer: answer
  task: task  # this and the next two are optional
  answer_prefix: answer_prefix
  max_new_tokens: max_new_tokens
