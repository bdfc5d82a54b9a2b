"""The fuzzer, for some minutes on each parser."""

from samestep.utils.errors import RunError, UserError
from samestep.utils.script import run_script
from tests.support.fuzz import READ, REFUSED, Options, fuzz
from tests.support.fuzz_samples import PARSERS


def main(args: Options) -> None:
    faults = 0
    for parser in args.parsers:
        if parser not in PARSERS:
            raise UserError(f"There is no parser '{parser}'. Choose from: {', '.join(PARSERS)}.")
        counts = fuzz(parser, args)
        own = counts.total() - counts[READ] - counts[REFUSED]
        print(f"{parser}: {counts[READ]:,} files read, {counts[REFUSED]:,} refused, {own:,} faults", flush=True)
        faults += own
    if faults:
        raise RunError(f"{faults:,} files were neither read nor refused. The first of each kind is in {args.out}.")


if __name__ == "__main__":
    run_script(main, Options)
