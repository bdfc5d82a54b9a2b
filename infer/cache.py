"""Show the size of the cache, or clear it."""

import shutil
from collections import Counter
from dataclasses import dataclass

from samestep.readers.io.paths import CACHE_SUFFIX
from samestep.utils.errors import UserError
from samestep.utils.options import OptionGroup
from samestep.utils.outputs.ledger import LEDGER
from samestep.utils.script import run_script
from samestep.utils.text.terminal import say

# SAMESTEP_CACHE may name a folder that holds other files too.
_OWN = (f"*/{'[0-9a-f]' * 32}*{CACHE_SUFFIX}", "inspect/sheet.png", f"inspect/{LEDGER}")


@dataclass
class Options(OptionGroup):
    """Show the size of the cache, which is $SAMESTEP_CACHE or else ~/.cache/samestep."""

    clear: bool = False
    """Delete what samestep wrote there, and nothing else. No run may be using it."""


def main(args: Options) -> None:
    from samestep.readers.io.cache import cache_root

    root, sizes = cache_root(), Counter[str]()
    try:
        for path in sorted(path for pattern in _OWN for path in root.glob(pattern)):
            files = [each for each in (path, *path.rglob("*")) if each.is_file()]
            sizes[path.parent.name] += sum(each.stat().st_size for each in files)
            if args.clear and path.is_dir():
                shutil.rmtree(path)
            elif args.clear:
                path.unlink()
    except OSError as error:
        raise UserError(f"The cache cannot be {'cleared' if args.clear else 'measured'}: {error}.") from None
    say(f"{'Cleared' if args.clear else 'The cache holds'} {sizes.total() / 1e6:,.1f} MB in {root}")
    for kind, size in sizes.items():
        say(f"  {kind:<12}{size / 1e6:>10,.1f} MB")


if __name__ == "__main__":
    run_script(main, Options)
