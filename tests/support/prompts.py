"""A row's context as the engine takes it."""

from kvexp.engine.prefill import ContextTokens


def context_tokens(lab, row, spec="no_press"):
    prompt, prompter = lab.prompt(spec, row), lab.source.prompter
    return ContextTokens(
        tokens=prompt.context.tokens,
        texts=prompt.context.texts(),
        n_prefix=prompt.n_prefix,
        n_question=prompt.n_question,
        suffix=prompt.suffix,
        encode=prompter.encode,
    )
