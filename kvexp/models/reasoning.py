"""How models mark the reasoning that comes before their answer."""

from typing import NamedTuple


class Tags(NamedTuple):
    open: str
    close: str


# gpt-oss writes to channels. Its template opens none, yet it always starts with its analysis.
HARMONY_TURN = "<|start|>assistant"
HARMONY = Tags("<|channel|>analysis<|message|>", "<|channel|>final<|message|>")
TAGS = (Tags("<think>", "</think>"), Tags("[THINK]", "[/THINK]"), Tags("<|channel>thought", "<channel|>"), HARMONY)


def is_tag(token: str) -> bool:
    return any(token in tag for tags in TAGS for tag in tags)


def opened_by(prompt: str) -> str:
    """The tag that the prompt leaves open, if any."""
    return next((tags.open for tags in TAGS if prompt.rstrip().endswith(tags.open)), "")


def skipping(prompt: str) -> str:
    """What must follow the prompt for the answer to come at once. Empty, unless the model is bound to think."""
    if prompt.endswith(HARMONY_TURN):
        return HARMONY.close
    return next((f"{tags.close}\n\n" for tags in TAGS if tags.open == opened_by(prompt)), "")


def split(reply: str, thinks: bool) -> tuple[str | None, str]:
    """The reasoning and the answer. A reply that ends while it reasons has no answer."""
    for tags in TAGS:
        if reply.lstrip().startswith(tags.open) or (thinks and tags.close in reply):
            thought, _, answer = reply.rpartition(tags.close) if tags.close in reply else (reply, "", "")
            if tags is HARMONY:
                thought = thought.removesuffix("assistant")  # the next message's header
            return thought.strip().removeprefix(tags.open).strip(), answer.lstrip()
    return None, reply
