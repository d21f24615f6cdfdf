# Any text, cut into contexts and their continuations, for perplexity.
name: text
path: null  # a file or a folder
pattern: "*"  # of the files in a folder, at any depth
length: 1024  # tokens of context
continuation: 128  # tokens that are scored
tasks: null
limit: null  # rows
fraction: null
metric: perplexity
encoding: utf-8
