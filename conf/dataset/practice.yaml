# What presses are fitted on by default: Python's manual and source, and made-up records and notes. Needs no download.
name: practice
tasks: null  # null: manual, source, records, notes
limit: 1000  # contexts per task, each with several questions
fraction: null
length: 1024  # most tokens of a context; they have from half as many
