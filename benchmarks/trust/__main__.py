"""Run the benchmark `trust`, or some of its cases. Exits 1 if a target is missed."""

from __future__ import annotations

import argparse
import sys

from benchmarks.trust import run, score


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trust", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a case, such as softmax or softmax:short-majority")
    parser.add_argument("--seen", action="store_true", help="leave out the held-out cases")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each tuning's winner and warnings")
    arguments = parser.parse_args()

    outcomes = run.outcomes(arguments.names, arguments.seen)
    if arguments.verbose or arguments.names:
        for outcome in outcomes:
            print(f"{outcome.name} ({'with a reference' if outcome.with_check else 'with none'}): {outcome.winner}")
            for warning in outcome.warnings:
                print(f"    warning: {warning}")
    results = list(score.results(outcomes))
    print(*score.misses(outcomes), *results, sep="\n")
    return int(not all(result.reaches(result.must) for result in results))


if __name__ == "__main__":
    sys.exit(main())
