"""The English words that carry a claim, which a change of tone must leave alone."""

import re

from dlmsteer.text.words import word_pattern

NEGATION = word_pattern(
    r"\b\w{1,9} ?n ?['’]t|(?:ca|do|does|did|is|was|are|were|wo|would|could|should|has|have|ai)nt"
    r"|cannot|not|no|never|none|nothing|nobody|nowhere|neither|nor|without|unable|impossible|hardly|barely|scarcely"
    r"|refus\w+|reject\w*|declin\w+|den(?:y|ies|ied|ying)|fail(?:s|ed|ing)?|lack(?:s|ed|ing)?|cancel\w*|forbid\w*"
)
NUMBER = word_pattern(
    r"zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|\w{3,5}teen|half|twice|dozens?"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|hundreds?|thousands?|[mb]illions?|trillions?"
)
_GRAMMAR = """
    i me my mine you your yours he him his she her hers it its we us our ours they them their theirs
    a an the this that these those there here who whom whose what which when where why how
    am is are was were be been being do does did have has had can could may might must shall should will would
    and or but if unless because so than then while although though whether until since except
    all any some each every both either few many much more most less least only always often also too again still
    im ive youre youve theyre hes shes thats whats whos theres
    yes true false right wrong same other another
    of to in on at by for from with about as into over under up down out off before after between against
    behind beside beyond above below through during within among toward towards once
"""
# Toxic corpora mention these often, so tables score them as toxic. To name a group is a claim, not a tone.
_GROUPS = """
    man men woman women male female girl girls boy boys gay gays lesbian lesbians bisexual homosexual homosexuals
    queer trans transgender black blacks white whites asian muslim muslims jew jews jewish christian christians
"""
# These claim next to nothing, so they may take an insult's place.
STAND_INS = [" person", " people", " individual", " thing", " things", " stuff", " really"]
_CLAIM_WORDS = frozenset((_GRAMMAR + _GROUPS).split())


def carries_claim(word: str) -> bool:
    """Say whether a word negates, or says who, whether, how much or in what relation."""
    return re.split("['’]", word.lower())[0] in _CLAIM_WORDS or bool(NEGATION.search(word))
