"""The vocabulary of the generated tasks."""


def _list(text: str, separator: str | None = None) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(separator))


ADJECTIVES = _list(
    """amber ancient bitter bold brave bright broken calm clever cold copper crimson curly dusty eager empty faint
    fancy fierce frozen gentle giant golden grand hidden hollow humble hungry jolly lazy lonely loud lucky mellow
    mighty narrow noble orange pale patient plain polite proud purple quick rapid rough royal rusty salty secret
    sharp shiny silent silver sleepy smooth sour steady sturdy swift tiny velvet violet wild wise wooden young"""
)

# None is part of another, or of a word in a prompt, because answers are matched as substrings.
NOUNS = _list(
    """acorn almond anchor antler apple apron attic badger bagel balloon bamboo banana banjo barrel basket beaver
    beetle bicycle biscuit blanket bonnet bottle bracelet broom bucket buffalo button cabbage cactus camel camera
    candle canoe canyon carpet carrot castle cellar cherry chimney circus clover coconut comet compass cookie
    cottage cradle crayon cricket crystal curtain cushion daisy diamond dolphin donkey dragon eagle elbow engine
    envelope falcon feather ferret fiddle fountain fossil galaxy garlic giraffe glacier glove goblet gorilla grape
    guitar hammer hammock harbor hazel hedgehog helmet heron honey igloo island jacket jaguar jelly jungle kayak
    kettle kitten koala ladder lagoon lantern lemon leopard lettuce lizard lobster locket magnet mango maple marble
    meadow melon mirror mitten monkey muffin mushroom napkin necklace needle noodle nutmeg oasis octopus olive onion
    orchid ostrich otter oyster paddle palace pancake panda parrot peach peanut pebble pelican pencil penguin pepper
    piano pickle pigeon pillow pirate planet pocket potato pretzel pudding pumpkin puppet puzzle pyramid quilt
    rabbit raccoon radish rainbow raisin raven ribbon robot rocket saddle salmon sandal sausage scarf shovel
    sparrow spider sponge squirrel statue sweater teapot temple thimble ticket tiger tomato tractor trumpet tulip
    tunnel turkey turnip turtle umbrella unicorn valley violin volcano waffle wagon wallet walnut walrus whale
    whistle willow wizard yogurt zebra zipper"""
)

NOISE = _list("The tide comes in.|The tide goes out.|A gull circles.|The day wears on.|Nothing else happens.", "|")

PEOPLE = _list(
    """The baker|A neighbour|The ferry pilot|Our teacher|The old gardener|A travelling clerk|The night nurse|My cousin|
    The mayor's driver|A student|The tailor|One of the masons|The postman|A retired judge|The cook|Her brother""",
    "|",
)
DEEDS = _list(
    """mended the fence|counted the sacks of flour|wrote a long letter|swept the front steps|argued about the weather|
    painted the shutters|waited for the morning train|sorted the old maps|carried water to the horses|
    read the news aloud|oiled the gate|borrowed a coat|watched the clouds gather|stacked the firewood|
    paid an overdue bill|practised a slow song|lost an afternoon|planted a row of beans""",
    "|",
)
SETTINGS = _list(
    """before breakfast|behind the mill|while the town slept|as the bells rang|near the station|for the second time|
    without a word|in spite of the rain|at the end of the lane|until the light failed|on market day|
    and then went home|, although nobody had asked|, as was the custom|, which took some time""",
    "|",
)
