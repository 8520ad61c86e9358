"""The command that lists and clears the cache."""

from typing import Annotated

from typer import Option

from dlmsteer.cli.options import grouped


@grouped
def cache(clear: Annotated[bool, Option("--clear", help="Delete it all. That only costs time.")] = False) -> None:
    """List what is kept on disk to make later runs quicker. Downloaded models are not part of it."""
    from dlmsteer.io.storage import KINDS, cache_folder, entries

    print(cache_folder())
    for kind, holds in KINDS.items():
        found = entries(kind)
        size = sum(each.st_size for each in found.values())
        print(f"  {kind}: {'deleted ' * clear}{len(found):,} files, {size / 1e6:,.1f} MB. {holds}")
    if clear:
        for path in entries(""):
            path.unlink(missing_ok=True)
