defaults:
  - _self_
  - model: smollm2_135m
  - demotion: none  # gives every press the keys structure_demotion, structure_min_repeats and structure_joiners
  - press: kvzip
  - quant: none
  - dataset: synthetic
  - sampling: greedy
  - executor: local
  - experiment: null
  - fit: null  # for python -m kvexp fit

ratio: 0.5  # the fraction of the cache removed
budget: null  # instead of ratio: pairs kept per head, on average
query_aware: false  # compress the question with the context
prefill_chunk: null  # evict after every so many tokens of the prefill
max_new_tokens: null  # null: each row's own
truncate: null  # right or middle: cut rows that exceed the window, instead of refusing them
max_context_tokens: null  # a lower limit than the model's window
seed: 0

samples: 1  # answers for each row
thinking: false  # the chat template's switch
system: null  # the system prompt
history: reference  # or model: whose answers to earlier turns a later turn sees

reference: null  # the press that every other is paired with, at each ratio
margin: 5  # points of score that the largest safe ratio may lose
fidelity: false  # KL divergence and top-1 agreement with the uncompressed model
save_masks: false

output_dir: outputs
experiment_name: kvexp  # in MLflow
recompute: false  # ignore stored results
batch_size: null  # most sequences decoded at once; null: from free memory

hydra:  # only its own launchers and sweepers write here
  job: {name: kvexp}
  job_logging: {loggers: {fontTools: {level: WARNING}}}  # or each PDF figure logs 55 lines
  run: {dir: '${output_dir}/hydra/${now:%Y-%m-%d_%H-%M-%S}'}
  sweep: {dir: '${output_dir}/hydra/${now:%Y-%m-%d_%H-%M-%S}'}
