"""Splits sentences into words, and lists the words that have a special meaning in grounding."""

import re
import string

# "Left the room" and "right away" name no side.
_SIDES = re.compile(
    r"\b(left(?! (the|an?|his|her|its|their)\b)|right(?! (away|now)\b))(?=(most|wards?|hand)?\b)",
    re.IGNORECASE,
)


def strip_punctuation(word: str) -> str:
    return word.strip(string.punctuation) or word


def split_words(sentence: str) -> list[str]:
    """Returns the words without punctuation. A word's position is its index in this list."""
    return list(map(strip_punctuation, sentence.split()))


def mirror_sentence(sentence: str) -> str:
    """Exchanges "left" and "right", also in "leftmost", "leftward" and "lefthand"."""
    return _SIDES.sub(lambda word: "right" if word[0].lower() == "left" else "left", sentence)


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


_CARDINALS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen "
    "sixteen seventeen eighteen nineteen twenty"
)
_ORDINALS = "first 1st,second 2nd,third 3rd,fourth 4th,fifth 5th,sixth 6th,seventh 7th,eighth 8th"
NUMBERS = {word: value for value, word in enumerate(_CARDINALS.split(), 1)}
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
NUMBERS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
MULTIPLIERS = {"dozen": 12, "hundred": 100, "thousand": 1000}
NUMBERS |= {"a": 1, "an": 1, "another": 1, "both": 2} | MULTIPLIERS
MANY = _words("some several many few numerous various multiple every each")
NEGATIONS = _words("no not without never isn't aren't doesn't don't")
# These are rare or are adjectives in the tagger's training captions, but are never a head noun.
PREPOSITIONS = _words("beneath underneath toward towards inside near from beside atop alongside")
PARTICLES = _words("up down over off on in into onto out away to from through across around")
# "A group of people" names the people, and leaves their number open unless it is a pair.
GROUPS = dict.fromkeys(
    _words("group herd flock crowd bunch lot lots pack school swarm number row line team set")
) | {"pair": 2, "couple": 2}
PLURALS = {"people": "person", "cattle": "cow", "police": "police officer", "folks": "person"}
EVERYONE = _words("everyone everybody")
PERSONS = _words("someone somebody anyone anybody") | EVERYONE
# People who are named by a job, a pastime, a relationship or a circumstance. A detector knows few
# of these nouns. Those that as often name a thing, such as "mixer" and "printer", are left out.
ROLES = _words(
    "accountant acrobat actor actress agent aide anchorman announcer applicant apprentice archer "
    "architect artist assailant assistant astronaut athlete attacker attendant attendee attorney "
    "aunt author babysitter backpacker baker ballerina banker barber barista bartender bather "
    "batsman beggar biker blogger bodyguard boss bowler boxer boyfriend bride bridesmaid brother "
    "builder burglar businessman businesswoman busker butcher butler buyer bystander caller "
    "cameraman candidate captain caregiver carer caretaker carpenter cashier catcher chauffeur "
    "cheerleader chef childminder citizen civilian classmate cleaner clerk client climber clown "
    "coach colleague comedian commuter competitor conductor contestant contractor cook cop courier "
    "cousin cowboy coworker co-worker criminal culprit customer cyclist dad daddy dancer daughter "
    "defender dentist detective diver doctor doorman driver drummer dude elder electrician "
    "employee engineer farmer father fighter firefighter fireman fisherman florist footballer "
    "foreman friend gardener gentleman girlfriend goalie goalkeeper golfer grandchild "
    "granddaughter grandfather grandma grandmother grandpa grandparent grandson granny groom guard "
    "guest guitarist gunman gymnast hairdresser handyman helper hiker homeowner host hostess "
    "housekeeper human hunter husband individual infant inmate inspector instructor intern "
    "interviewer intruder janitor jockey jogger journalist judge juggler kayaker laborer labourer "
    "lad landlady landlord lawyer lecturer librarian lifeguard locksmith magician maid mailman "
    "manager mechanic medic member miner mom mommy monk mother motorcyclist motorist mum musician "
    "nanny neighbor neighbour nephew newborn niece nun nurse occupant offender officer official "
    "onlooker operator opponent owner painter paramedic parent participant partner passenger "
    "passer-by passerby patient patron pedestrian pensioner performer pharmacist photographer "
    "physician pianist pickpocket pilot player plumber policeman policewoman politician porter "
    "postman presenter priest prisoner professor protester pupil receptionist referee relative "
    "reporter rescuer researcher resident retiree rider robber roommate rower runner sailor "
    "salesman salesperson saleswoman schoolboy schoolchild schoolgirl scientist secretary seller "
    "senior sheriff shopkeeper shoplifter shopper sibling singer sister skateboarder skater skier "
    "smoker snowboarder soldier son spectator spouse sprinter staff steward stranger student "
    "supervisor surfer surgeon suspect swimmer tailor teacher teammate technician teen teenager "
    "tenant therapist thief toddler tourist trainee traveler traveller trespasser trucker tutor "
    "umpire uncle user vandal vendor vet veterinarian victim villager violinist visitor vlogger "
    "volunteer waiter waitress warden welder wife witness worker workman wrestler youngster youth"
)
PEOPLE = _words("man woman boy girl lady guy child kid baby adult") | ROLES
# These are common as verbs, but name a thing when they stand alone.
THINGS = _words(
    "batter bear board bowl box brush building clothing crossing drawing drill drink duck fire "
    "fish fly head hose iron lock mop paint painting park pet plant railing ring saw seat shed "
    "sign sink ski slide stick swing tie toy train watch"
)
# The dictionaries lack these, and each is one letter from a common word.
RECENT = _words("app blog cafe drone hoody hoodie lego quad selfie suv tv vape vlog wifi")
# Places, directions and times have no box.
SCENERY = _words(
    "air area beach city corner countryside edge "
    "court day direction end evening field floor forest frame garden "
    "grass ground highway hill home intersection kitchen lake land lawn meadow "
    "moment morning night ocean park path pavement place playground pond pool rain river "
    "road room sand scene sea side sidewalk sky slope snow speed stage street time town "
    "track video view water way wind wood yard"
)
# In "close to the camera" and "the left of the screen", these refer to the image itself.
VIEW = _words("camera cam screen picture pic photo image")
# After "in", "with" or "wearing", these describe someone rather than name another object.
CLOTHES = _words(
    "cap clothes clothing coat dress glasses hair hat helmet hoodie jacket jean jeans jersey pant "
    "scarf shirt shoe shorts skirt suit sunglasses sweater t-shirt top trouser trousers uniform "
    "vest"
)
COLOURS = _words("black blue brown gray green grey orange pink purple red white yellow")


DISTINCT_COLOURS = tuple(sorted(COLOURS - {"grey"}))


def _lexicon(**groups: str) -> dict[str, str]:
    return {word: meaning for meaning, listed in groups.items() for word in listed.split()}


ORDINALS = {word: n for n, forms in enumerate(_ORDINALS.split(","), 1) for word in forms.split()}
# Words for an object's position in the frame, or for its size.
PLACES = _lexicon(
    left="left leftmost left-most left-hand",
    right="right rightmost right-most right-hand",
    top="top topmost upper uppermost highest higher",
    bottom="bottom lower lowest",
    front="front frontmost foreground nearest nearer closest closer close near",
    back="back background rear far farthest furthest farther further distant distance behind",
    middle="middle center centre central",
    big="big bigger biggest large larger largest tall taller tallest",
    small="small smaller smallest little tiny shorter shortest",
)
# Words for an object's position relative to the next object in the sentence.
RELATIONS = _lexicon(
    left="left",
    right="right",
    top="above over atop top",
    bottom="below under underneath beneath",
    front="front",
    back="behind",
    near="next beside besides by near nearest nearer closest closer close alongside between",
    far="far farthest furthest farther further",
)
# These say that two objects touch. Verbs are listed by their lemma.
CONTACTS = _words("on onto in inside hold carry ride")
# After these verbs, "on" and "in" say no such thing.
NO_CONTACT = _words("turn switch look stare peer focus")
# Words for a motion that a track can show. Verbs are listed by their lemma.
MOTIONS = _lexicon(
    moving="move walk run drive jump bounce roll slide fly swim race jog stroll",
    still="still motionless stationary stop stay wait parked",
    turning="turn",
    fast="fast faster fastest quickly",
    slow="slow slower slowest slowly",
    left="leftward leftwards",
    right="rightward rightwards",
    top="rise upward upwards",
    bottom="fall drop downward downwards",
    front="approach",
)
# These verbs are checked against a track's motion only, since no single frame shows them.
TRAVEL = _words("move walk stroll drive roll slide turn")
# These verbs describe an object, and name no action.
STATES = _words("be have wear dress seem appear")


def number(word: str) -> int | None:
    """Returns the value of "7", "seven" or "twenty-seven"."""
    if re.fullmatch(r"\d{1,9}", word):
        return int(word)
    parts = word.split("-")
    return sum(NUMBERS[part] for part in parts) if NUMBERS.keys() >= set(parts) else None
