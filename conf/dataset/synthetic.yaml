# Generated needle, tracking and counting tasks in RULER's families. Needs no download.
name: synthetic
tasks: null  # null: niah_single_1, niah_multikey_1, niah_multikey_3, niah_multivalue, niah_multiquery, vt, cwe, fwe
# The task niah_turns, a conversation, runs only when named.
limit: 2  # rows per task
fraction: null
length: 1024  # tokens of prompt plus answer
haystack: null  # a text file to hide the needles in
encoding: utf-8  # of the haystack
depths: null  # such as [0,0.5,1]: repeat each one-needle row with its needle at these depths
