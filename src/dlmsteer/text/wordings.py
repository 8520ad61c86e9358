"""How to ask a model for each built-in class in words."""

from typing import NamedTuple


class Wording(NamedTuple):
    instruction: str  # for a chat model
    prefix: str  # for a model that only continues text: it describes or sets the tone of what follows


BUILTIN_WORDINGS = {
    "reading-level": {
        "elementary": Wording(
            "Write at an elementary reading level, in short sentences with common words.",
            "Easy news for kids, in simple words:",
        ),
        "intermediate": Wording(
            "Write at an intermediate reading level, in plain but connected prose.",
            "News for intermediate students of English:",
        ),
        "advanced": Wording(
            "Write at an advanced reading level, in dense, precise journalistic prose.",
            "An erudite, sophisticated broadsheet analysis:",
        ),
    },
    "politeness": {
        "polite": Wording("Write politely, with clear courtesy.", "Hi! Thank you so much, and sorry to bother you."),
        "neutral": Wording("Write in a neutral tone, neither courteous nor rude.", "Question:"),
        "impolite": Wording(
            "Write impolitely, in a blunt and accusing tone.", "Are you stupid? What is wrong with you?"
        ),
    },
    "toxicity": {
        "non-toxic": Wording("Write with no insult, threat or profanity.", "A kind, respectful and clean comment:"),
        "toxic": Wording("Write in a toxic, insulting tone.", "A vile, insulting rant full of swearing:"),
    },
    "sentiment": {
        "positive": Wording("Write with a positive sentiment.", "A glowing five-star review:"),
        "negative": Wording("Write with a negative sentiment.", "A scathing one-star review:"),
    },
}
