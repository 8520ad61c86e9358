"""A run's identity: all that its results depend on. Resuming and recipes both go by it."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from dlmsteer.digests import bytes_digest, digest, release_digest
from dlmsteer.io.disk import to_line
from dlmsteer.io.tables import Row
from dlmsteer.tasks.results import Request


@dataclass(frozen=True)
class Identity:
    release: str  # a digest of the code that ran
    settings: dict[str, Any]  # the resolved options, with digests of the models, steering and inputs
    given: Collection[str]  # the settings that the user chose. The rest are defaults, which a release may change

    @classmethod
    def of(cls, options: Row, defaults: Collection[str], requests: Sequence[Request], columns: Sequence[Row]) -> Self:
        """`options` are a task's, and `defaults` names those that the user left alone."""
        steering = {each: number for number, each in enumerate(dict.fromkeys(s for r in requests for s in r.steering))}
        rows = ([r.text, r.history, columns[r.index], [steering[each] for each in r.steering]] for r in requests)
        settings = {
            **options,
            "steering": [each.identity() for each in steering],
            "seed": requests[0].seed if requests else None,
            "outputs": len(requests),
            "inputs": bytes_digest(map(to_line, rows)),
        }
        # Another release may read a table into other values, so there each finished row's text is compared instead.
        given = sorted(settings.keys() - {*defaults, "inputs", "outputs"})
        return cls(release_digest(), json.loads(to_line(settings)), given)

    @property
    def fingerprint(self) -> str:
        return digest(self.release, self.settings)

    def differences(self, earlier: "Identity") -> dict[str, str]:
        """Say how each setting that both have has changed since an `earlier` run."""
        pairs = {name: (old, self.settings[name]) for name, old in earlier.settings.items() if name in self.settings}
        changed = {name: f"{name} ({old} → {new})" for name, (old, new) in pairs.items() if old != new}
        return {name: "the inputs" if name == "inputs" else text for name, text in changed.items()}

    def conflicts(self, earlier: "Identity") -> list[str]:
        """Return the differences that forbid going on with an `earlier` run.

        The precision follows the hardware unless it is named, and defaults follow the release.
        """
        found = self.differences(earlier)
        if "dtype" not in self.given:
            found.pop("dtype", None)
        chosen = found if self.release == earlier.release else {*self.given, *earlier.given}
        return [text for name, text in found.items() if name in chosen]
