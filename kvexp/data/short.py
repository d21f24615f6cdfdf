"""`dataset=short`: contexts so small that a budget rounds to nothing, for sweeping the floors."""

from collections.abc import Sequence

from kvexp.data.catalog import SHORT_TASKS
from kvexp.data.rows import Row
from kvexp.data.sampling import select
from kvexp.data.settings import ShortSettings

_FERRY = "The ferry to the island leaves at noon, and its captain is called Maria."
_SHOP = "Tom keeps a small shop beside the river, where he sells nothing but honey and candles."

# (context, question, answer prefix, answer), two for each task. Lengths are under SmolLM2's tokenizer.
_ROWS = (
    ("Paris", "Which city did I name?", "You named", "Paris"),
    ("blue", "Which colour did I name?", "You named the colour", "blue"),
    ("Buy apples", "What should I buy?", "You should buy", "apples"),
    ("Visit Rome", "Which city should I visit?", "You should visit", "Rome"),
    ("Anna likes tea", "What does Anna like?", "Anna likes", "tea"),
    ("Tom plays chess", "What does Tom play?", "Tom plays", "chess"),
    ("The door is green", "What colour is the door?", "The door is", "green"),
    ("My dog is Max", "What is my dog called?", "Your dog is called", "Max"),
    ("The password is lemon.", "What is the password?", "The password is", "lemon"),
    ("We meet on Friday.", "On which day do we meet?", "We meet on", "Friday"),
    ("The spare key is under the piano.", "Where is the spare key?", "The spare key is under the", "piano"),
    ("Our train leaves from platform nine today.", "From which platform?", "It leaves from platform", "nine"),
    (_FERRY, "What is the captain called?", "The captain is called", "Maria"),
    (
        "Tom keeps a small shop beside the river, where he sells nothing but honey.",
        "What does Tom sell?",
        "Tom sells",
        "honey",
    ),
    (
        f"{_FERRY} She has sailed this route for twenty years, always with a black cat aboard.",
        "Which animal is aboard?",
        "The animal aboard is a black",
        "cat",
    ),
    (
        f"{_SHOP} He closes every Tuesday, when he goes to look after his bees.",
        "On which day does Tom close?",
        "Tom closes every",
        "Tuesday",
    ),
    (
        f"{_FERRY} She has sailed this route for twenty years, always with a black cat aboard. A ticket costs "
        "seven coins, and children ride free. In winter the crossing takes twice as long, because the boat must "
        "steer around the drifting ice floes.",
        "How many coins does a ticket cost?",
        "A ticket costs",
        "seven",
    ),
    (
        f"{_SHOP} He closes every Tuesday, when he goes to look after his bees. His sister Clara paints the labels "
        "by hand, and their neighbour carries the jars to market. Last spring a flood reached the door but spared "
        "all of the shelves.",
        "Who paints the labels?",
        "The labels are painted by",
        "Clara",
    ),
)


def load_short(settings: ShortSettings, *, seed: int) -> Sequence[Row]:
    rows = [
        Row(
            index=index,
            task=SHORT_TASKS[index // 2],
            context=context,
            question=f"\n\n{question}",
            answer_prefix=answer_prefix,
            answers=(answer,),
            max_new_tokens=6,
            metric="contains",
        )
        for index, (context, question, answer_prefix, answer) in enumerate(_ROWS)
    ]
    return [rows[place] for place in select((row.task for row in rows), settings, seed=seed, source="short")]
