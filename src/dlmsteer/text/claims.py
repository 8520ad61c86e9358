"""The few English words that need to be known by name: negations and grammar words."""

from dlmsteer.text.words import word_pattern

NEGATION = word_pattern(
    r"\b\w{1,9}n['’]t|(?:ca|do|does|did|is|was|are|were|wo|would|could|should|has|have|ai)nt"
    r"|cannot|not|no|never|none|nothing|nobody|nowhere|neither|nor|unable"
)
_GRAMMAR = """
    i me my mine you your yours he him his she her hers it its we us our ours they them their theirs
    a an the this that these those there here who whom whose what which when where why how
    am is are was were be been being do does did have has had can could may might must shall should will would
    and or but if unless because so than then while although though whether until since except
    all any some each every both either few many much more most less least only also too again still
    of to in on at by for from with about as into over under up down out off before after between against
"""
_GRAMMAR_WORDS = frozenset(_GRAMMAR.split())


def is_grammar(word: str) -> bool:
    """Say whether a word names no subject and passes no judgement."""
    return word.lower().split("'")[0] in _GRAMMAR_WORDS or bool(NEGATION.fullmatch(word))
