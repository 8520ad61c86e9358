import numpy as np

from dlmsteer.caching import remembered


def test_a_result_is_computed_once_and_a_bad_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert remembered("a", lambda: np.arange(2)).tolist() == remembered("a", None).tolist() == [0, 1]
    assert remembered("b", lambda: np.arange(1)).tolist() == [0]
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(b"cut off")
    assert remembered("a", lambda: np.arange(3)).tolist() == [0, 1, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert remembered("a", lambda: np.arange(1)).tolist() == [0]
