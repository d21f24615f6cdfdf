"""The independent answer: the stock model in eager mode, fed the whole sequence anew for every token."""

import torch
from transformers import AutoConfig

from tests.support.models import auto_class


class Naive:
    def __init__(self, folder):
        auto = auto_class(AutoConfig.from_pretrained(folder))
        self.network = auto.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        self.layers = self.network.get_decoder().layers
        config = self.network.config.get_text_config()
        modes = dict(enumerate(getattr(config, "kv_sharing_modes", ())))
        stores = {config.layer_types[number]: number for number, mode in modes.items() if mode == "store"}
        # A layer that reads another's pairs loses those that the other loses.
        self.sources = {number: stores[config.layer_types[number]] for number, mode in modes.items() if mode == "reuse"}

    @torch.no_grad()
    def logits(self, tokens, hidden=None):
        """`hidden[layer]` is `[KV head, query, key]`: true where a query must not see a key."""

        def add_mask(module, args, kwargs):
            extra = torch.where(hidden[module.layer_idx], -1e30, 0).repeat_interleave(module.num_key_value_groups, 0)
            return args, kwargs | {"attention_mask": kwargs["attention_mask"].clamp(min=-1e30) + extra}

        attentions = [self.layers[number].self_attn for number in hidden or ()]
        hooks = [attention.register_forward_pre_hook(add_mask, with_kwargs=True) for attention in attentions]
        try:
            return self.network(torch.tensor([tokens]), use_cache=False).logits[0]
        finally:
            for hook in hooks:
                hook.remove()

    def masked_logits(self, tokens, keep):
        """`keep[layer]` is `[KV head, context token]`, and binds every query after the context."""
        hidden = {}
        for number, mask in (keep | {reader: keep[n] for reader, n in self.sources.items() if n in keep}).items():
            n_context = mask.shape[1]
            hidden[number] = torch.zeros(len(mask), len(tokens), len(tokens), dtype=torch.bool)
            hidden[number][:, n_context:, :n_context] = ~torch.as_tensor(mask)[:, None]
        return self.logits(tokens, hidden)

    def answer(self, prompt, keep):
        """The greedy tokens, and the log-probabilities of the first."""
        tokens, answer, first = [*prompt.context.tokens, *prompt.question], [], None
        while len(answer) < prompt.max_new_tokens and answer[-1:] != [0]:
            logits = self.masked_logits(tokens + answer, keep)[-1]
            first = logits.log_softmax(-1) if first is None else first
            answer.append(int(logits.argmax()))
        return answer, first
