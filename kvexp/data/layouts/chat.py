"""Chat logs: `messages` of `role` and `content`, or ShareGPT's `conversations` of `from` and `value`."""

import re
from typing import Any

from kvexp.data.cells import structure
from kvexp.data.layouts.base import UNLABELLED, Reading, answer_of, text
from kvexp.data.records import ABSENT, Record, RecordError, as_text, has, lookup

_ROLES = {"developer": "system", "human": "user", "gpt": "assistant", "model": "assistant"}
_QUESTION_CHARACTERS = 500


def _message(message: Any) -> tuple[str, str]:
    if not isinstance(message, dict) or not (has(message, "role", "content") or has(message, "from", "value")):
        raise RecordError("each message must be an object with a role and a content")
    role_key, content_key = ("role", "content") if has(message, "role", "content") else ("from", "value")
    role, content = text(message, role_key).strip().lower(), lookup(message, content_key)
    role = _ROLES.get(role, role)
    if role not in ("system", "user", "assistant") or message.get("tool_calls"):
        raise RecordError(f"only system, user and assistant messages of text can be run, and no tools ({role!r:.40})")
    parts = content if isinstance(content, list) else [content]
    if any(isinstance(part, dict) and part.get("text") is None for part in parts):
        raise RecordError("a message has a part that is not text")
    return role, "".join(as_text(part["text"] if isinstance(part, dict) else part, "content") for part in parts)


def _split(message: str) -> tuple[str, str]:
    """A first message as context and question. The prompt is the same wherever it is cut; what is compressed is not."""
    end = len(message.rstrip())
    start = max(0, end - _QUESTION_CHARACTERS)
    for boundary in (r"\n\s*\n(?!\(?A[.)] )", r"\n(?!\(?[A-J][.)] )", r"[.!?] +|[。！？]"):
        cuts = [found.end() for found in re.compile(boundary).finditer(message, start, end - 1)]
        if cuts:
            return message[: cuts[-1]], message[cuts[-1] :]
        if not start:  # short, and one paragraph
            return "", message
    return message, ""


def messages(record: Record, source: str) -> Reading | None:
    column = next((name for name in ("messages", "conversations") if has(record, name)), None)
    if column is None or has(record, "question"):
        return None
    log = structure(lookup(record, column))
    if not isinstance(log, list):
        raise RecordError(f"{column} must be a list of objects, each with a role and a content")
    roles: list[str] = []
    parts: list[list[str]] = []
    for role, content in map(_message, log):
        if roles[-1:] != [role]:
            roles.append(role)
            parts.append([])
        parts[-1].append(content)
    texts = ["\n\n".join(contents) for contents in parts]
    fields: dict[str, Any] = {}
    if roles[:1] == ["system"]:
        fields["system"], roles, texts = texts[0], roles[1:], texts[1:]
    if not roles or set(roles[::2]) != {"user"} or set(roles[1::2]) - {"assistant"}:
        raise RecordError("after any system prompt, the messages must go from user to assistant and back")
    questions, replies = texts[::2], texts[1::2]
    if not has(record, "context"):
        fields["context"], questions[0] = _split(questions[0])
    answers: list[Any] = [*replies, UNLABELLED][: len(questions)]
    if (own := answer_of(record)) is not ABSENT:
        answers[-1] = own
    fields |= {"question": questions, "answer": ABSENT if answers == [UNLABELLED] else answers}
    return Reading(fields, uses=(column,), replies=replies)
