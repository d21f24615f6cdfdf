import pytest
from tokenizers import Tokenizer

from kvexp.errors import KvexpError
from kvexp.models.prompts import Prompter, PromptStyle
from tests.support.models import byte_tokenizer
from tests.support.runs import make_row

ROW = make_row("0123456789", "Who?", index=3, max_new_tokens=5, answer_prefix="It")
SUFFIX = "<|end|><|assistant|>\nIt"


def parts(row=ROW, window=100, **style):
    tokenizer = byte_tokenizer()
    prompt = Prompter(tokenizer, window).build(row, PromptStyle(**style))
    return tokenizer.decode(prompt.context.tokens), tokenizer.decode(prompt.question), prompt


def test_the_template_is_split_around_the_question():
    assert parts()[:2] == ("<|user|>\n0123456789", f"Who?{SUFFIX}")
    assert parts(question="joined")[:2] == ("<|user|>\n0123456789Who?", SUFFIX)
    assert parts(chat_template=False)[:2] == ("0123456789", "Who?\nIt")


@pytest.mark.parametrize("question", ["uncompressed", "joined"])
@pytest.mark.parametrize(("truncate", "left"), [("right", "012345"), ("middle", "012789")])
def test_truncation_cuts_the_text_alone(truncate, left, question):
    context, asked, prompt = parts(window=2 + 6 + 4 + 5 + 5, truncate=truncate, question=question)
    assert context + asked == f"<|user|>\n{left}Who?{SUFFIX}" and prompt.truncated == 4


def test_a_row_that_is_too_long_is_named():
    assert parts(window=26)[2].truncated == 0
    with pytest.raises(KvexpError, match=r"row 3 \(task test\) has a context of 12 tokens.* Set truncate="):
        parts(window=25)
    with pytest.raises(KvexpError, match="No cut can fit it"):
        parts(window=16, truncate="right")


@pytest.mark.parametrize("text", ["a<|end|><|assistant|>b", "ends in #", "KVEXPUSERTEXT", "{{ messages }}"])
def test_users_text_stays_text(text):
    context, question, prompt = parts(make_row(text, text))
    assert (context, question) == (f"<|user|>\n{text}", f"{text}<|end|><|assistant|>\n")
    assert [token for token in prompt.context.tokens + prompt.question if token < 3] == [1, 0, 2]


def test_text_is_split_as_the_published_tokenizer_file_splits_it(smollm):
    published = Tokenizer.from_file(str(smollm.source.snapshot.folder / "tokenizer.json"))
    sample = "A list:\n\n1. rope  22. tar\n\n\n3,000 kg"
    assert smollm.source.prompter.encode(sample) == published.encode(sample).ids
