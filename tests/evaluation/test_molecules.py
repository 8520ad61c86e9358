import json

import pytest


def test_validity_novelty_and_qed(cli, write):
    write("known.csv", "smiles\nOCC\nC\n")
    outputs = [
        "CCO",
        "C(O)C",
        "CC(=O)Oc1ccccc1C(=O)O",
        "C1CC",
        "C C",
    ]  # ethanol twice, aspirin, and two that are broken
    write("run.jsonl", "".join(json.dumps({"input": "", "output": text, "target": "high"}) + "\n" for text in outputs))
    scores = json.loads(cli("evaluate", "run.jsonl", "--judge", "qed:0.5", "--molecules", "known.csv", "--json").out)
    expected = {"valid": 0.6, "unique": 2 / 3, "novel": 1 / 3, "novel_qed": 0.550, "qed": 0.4546, "accuracy": 0.2}
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=0.001)
