"""A row's context as the engine takes it."""

from kvexp.library import compression


def context_tokens(lab, row, spec="no_press"):
    return compression.context_tokens(lab.source.prompter, lab.prompt(spec, row))
