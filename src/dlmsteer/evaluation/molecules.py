"""Scoring SMILES strings with RDKit: validity, novelty and drug-likeness (QED)."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dlmsteer.errors import InputError, require_extra
from dlmsteer.evaluation.judging import ScoringJudge


class Molecule(NamedTuple):
    smiles: str  # canonical, so that equal molecules compare equal
    qed: float


def canonical(text: str) -> str | None:
    """Return a molecule's one spelling, or None if RDKit cannot read it."""
    require_extra("rdkit", "molecules")
    from rdkit import Chem, rdBase

    with rdBase.BlockLogs():  # RDKit would take what follows a space as the molecule's name
        molecule = Chem.MolFromSmiles(text.strip()) if len(text.split()) == 1 else None
    return None if molecule is None else Chem.MolToSmiles(molecule)


@lru_cache(maxsize=4096)
def parse(text: str) -> Molecule | None:
    if (smiles := canonical(text)) is None:
        return None
    from rdkit import Chem, rdBase
    from rdkit.Chem import QED

    with rdBase.BlockLogs():
        return Molecule(smiles, QED.qed(Chem.MolFromSmiles(text.strip())))


class Chemistry:
    """Validity is a share of all samples. The other measures cover the valid ones, or the novel ones."""

    def __init__(self, known: Iterable[str]) -> None:
        self._known = set(map(canonical, known))

    def __call__(self, texts: Sequence[str]) -> list[dict[str, float | None]]:
        rows: list[dict[str, float | None]] = []
        seen: set[str] = set()
        for molecule in map(parse, texts):
            rows.append({"valid": molecule is not None})
            if molecule:
                novel = molecule.smiles not in self._known
                rows[-1].update(unique=molecule.smiles not in seen, novel=novel, qed=molecule.qed)
                rows[-1]["novel_qed"] = molecule.qed if novel else None
                seen.add(molecule.smiles)
        return rows


class QedJudge(ScoringJudge):
    """Calls a molecule high if its QED reaches the threshold. One that cannot be read is low."""

    classes = ("low", "high")

    def __init__(self, threshold: str) -> None:
        super().__init__()
        try:
            self.name, self._threshold = f"qed:{threshold}", float(threshold)
        except ValueError:
            raise InputError("After 'qed:' comes the least QED that counts as high, as in qed:0.55.") from None

    def probabilities(self, texts: Sequence[str]) -> NDArray[np.float64]:
        return np.eye(2)[[int(each is not None and each.qed >= self._threshold) for each in map(parse, texts)]]
