"""Run one benchmark: python -m benchmarks NAME ...

Only that benchmark's module is imported, so the list shows at once, and `commands` measures from a small process.
"""

import sys
from importlib import import_module

BENCHMARKS = {
    "rewriter": "Write the diffusion rewriter's unchecked drafts, or a prompted chat model's",
    "rewriting": "Write checked rewrites, and time rewriting and checking",
    "checks": "Measure the checks of a rewrite against labels, and fit the regression that joins them",
    "retries": "Compare ways of drafting again after a draft has failed its checks",
    "generation": "Write and judge new text: by class, as training data, as JSON, and in other libraries' loops",
    "blind": "Have outputs labelled by a reader who cannot see their system, and score the labels",
    "speed": "Time the sampler against plain loops and transformers",
    "commands": "Measure the time and memory of whole commands, and of a server",
    "real-size": "Measure the memory and speed of LLaDA and Dream at their real size, on random weights",
    "documents": "Hold the Markdown reader to a specification, and time the readers on long documents",
    "device": "Check a GPU against the CPU, and time a model on it",
}


def usage() -> str:
    rows = [f"  {name:12}{summary}" for name, summary in BENCHMARKS.items()]
    ending = "Add --help after a name for its arguments. docs/results.md has the figures that they gave."
    return "\n".join(["Usage: python -m benchmarks NAME ...", "", *rows, "", ending])


def main(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(usage())
        return
    name = arguments[0]
    if name not in BENCHMARKS:
        print(f"No benchmark is called {name!r}.\n\n{usage()}", file=sys.stderr)
        sys.exit(2)
    import_module(f"benchmarks.{name.replace('-', '_')}").app(arguments[1:], prog_name=f"python -m benchmarks {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
