"""Synonyms and opposites, which a masked model gives when it is shown a dictionary entry with a gap."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from dlmsteer.engine.probe import Probe
from dlmsteer.engine.runner import Runner

SYNONYMS = "Synonyms: {},", ", and others."
OPPOSITES = "The opposite of {} is", "."
_CANDIDATES = 64
_LONGEST = 30  # letters of a word that are shown

Entry = dict[int, float]  # the tokens of other words, likeliest first, with chances that sum to 1


@dataclass
class Thesaurus:
    frame: tuple[str, str]  # the text before and after the gap
    runner: Runner
    _entries: dict[str, Entry] = field(default_factory=dict)

    def __getitem__(self, word: str) -> Entry:
        self.prepare([word])
        return self._entries[word.lower()]

    def prepare(self, words: Iterable[str]) -> None:
        """Look up many words at once, which is faster than one by one."""
        encode, (before, after) = self.runner.backbone.vocabulary.encode, self.frame
        new = sorted({word.lower() for word in words}.difference(self._entries))
        probes = [Probe(encode(before.format(word[:_LONGEST])), encode(after)) for word in new]
        for number, log_chances in self.runner.ask(probes):
            chances, tokens = log_chances.exp().topk(min(_CANDIDATES, len(log_chances)))
            ranked = zip(tokens.tolist(), chances.tolist(), strict=True)
            others = {token: chance for token, chance in ranked if chance > 0 and self._is_other(token, new[number])}
            total = sum(others.values())
            self._entries[new[number]] = {token: chance / total for token, chance in others.items()}

    def _is_other(self, token: int, word: str) -> bool:
        [text] = self.runner.backbone.vocabulary.texts[token : token + 1] or [""]  # some ids have no token
        return bool(re.fullmatch(r" [^\W\d_]{3,}", text)) and text[1:].lower() != word
