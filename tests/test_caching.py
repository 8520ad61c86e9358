import numpy as np

from dlmsteer.files.caching import cached


def test_a_result_is_computed_once_and_a_bad_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cached("a", lambda: np.arange(2)).tolist() == cached("a", None).tolist() == [0, 1]
    assert cached("b", lambda: np.arange(1)).tolist() == [0]
    for file in tmp_path.rglob("*.safetensors"):
        file.write_bytes(b"cut off")
    assert cached("a", lambda: np.arange(3)).tolist() == [0, 1, 2]
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert cached("a", lambda: np.arange(1)).tolist() == [0]
