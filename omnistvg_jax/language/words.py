"""A sentence's words, and those that the phrase finder knows by heart."""

import re
import string

_SIDES = re.compile(r"\b(left|right)\b", re.IGNORECASE)


def bare(word: str) -> str:
    return word.strip(string.punctuation) or word


def bare_words(sentence: str) -> list[str]:
    """A word's position, everywhere, is its place in this list."""
    return list(map(bare, sentence.split()))


def mirror_sentence(sentence: str) -> str:
    """Exchanges the whole words "left" and "right"."""
    return _SIDES.sub(lambda word: "right" if word[0].lower() == "left" else "left", sentence)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COUNTED = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
NUMBERS = {word: number for number, word in enumerate(_COUNTED.split(), 1)}
NUMBERS |= {"a": 1, "an": 1, "another": 1, "both": 2, "dozen": 12}
DETERMINERS = _words(
    "the this these those some several many few all each every any no my your his her its our "
    "their other more most numerous various multiple"
)
PREPOSITIONS = _words(
    "aboard about above across after against along alongside amid among around at atop before "
    "behind below beneath beside besides between beyond by down during for from in inside into "
    "like near nearby next of off on onto opposite out outside over past through throughout to "
    "toward towards under underneath up upon via with within without"
)
# After these a new subject may come, and so a new verb.
CLAUSE_STARTS = _words("while as when whereas because until although though where if")
JOINS = _words("and or but then plus nor")
RELATIVES = _words("who that which whom whose")
AUXILIARIES = _words(
    "am is are was were be been being has have had having do does did will would can could may "
    "might must shall should isn't aren't doesn't don't"
)
PRONOUNS = _words(
    "i you he she it we they me him us them itself himself herself themselves what there here "
    "something anything everything nothing others"
)
ADVERBS = _words(
    "away not very too also again together apart forward forwards backward backwards ahead uphill "
    "downhill upstairs downstairs indoors outdoors still just now often quite really so finally "
    "first twice once alone forth"
)
# "A group of people" names the people, and leaves their number open unless it is a pair.
GROUPS = dict.fromkeys(
    _words("group herd flock crowd bunch lot lots pack school swarm number row line team set")
) | {"pair": 2, "couple": 2}
PLURALS = {"people": "person", "cattle": "cow", "police": "police officer", "folks": "person"}
UNCHANGED_PLURALS = _words("sheep fish deer goldfish moose bison salmon aircraft")
PERSONS = _words("someone somebody")
# Places, directions and times have no box.
SCENERY = _words(
    "air area back background beach bottom camera center centre city corner countryside "
    "court day direction distance end evening field floor foreground forest frame front garden "
    "grass ground highway hill home intersection kitchen lake land lawn left meadow middle "
    "moment morning night ocean park path pavement place playground pond pool rain right river "
    "road room sand scene screen sea side sidewalk sky slope snow speed stage street time top town "
    "track video view water way wind wood yard"
)
# After "in" or "wearing", these describe someone rather than name another object.
CLOTHES = _words(
    "black blue brown gray green grey orange pink purple red white yellow cap clothes clothing "
    "coat dress glass glasses hat helmet hoodie jacket jean jeans jersey pant pants scarf shirt "
    "shoe short shorts skirt suit sunglasses sweater t-shirt top trouser trousers uniform vest"
)
