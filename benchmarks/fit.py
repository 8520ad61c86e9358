"""Time and peak memory of `fit` as a corpus grows: python -m benchmarks.fit yelp_train.tsv (Linux)"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def main(corpus):
    header, *rows = corpus.read_text(encoding="utf-8").splitlines(keepends=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, corpus.name)
        for copies in (1, 3, 10):
            path.write_text(header + "".join(rows) * copies, encoding="utf-8")
            command = [sys.executable, "-m", "dlmsteer", "fit", path, "-o", Path(folder, "table.safetensors")]
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
            assert status == 0
            seconds = time.perf_counter() - start
            print(f"{copies * len(rows):>9,} rows: {seconds:5.1f} s, {usage.ru_maxrss / 1e6:.2f} GB", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
