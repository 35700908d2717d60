"""Measure django-actors against hand-written code and its peers, on throwaway databases."""

import argparse
import multiprocessing
import sys
from pathlib import Path

from benchmarks import figures, session
from benchmarks.catalogue import (
    BACKGROUND,
    CONTENDERS,
    DATABASES,
    EXTRAS,
    INTERFACES,
    ISOLATION,
    KEYED,
    PARTS,
    POOLED,
    PRESSURE,
    ROWS,
    STRESS,
    WRAPPED,
)
from tests.harness import databases
from tests.harness.server import Unavailable

GROUPS = {
    "table": ROWS,
    "keyed": KEYED,
    "pooled": POOLED,
    "wrapped": WRAPPED,
    "interfaces": list(INTERFACES),
    "extras": list(EXTRAS),
    "fairness": ["flood", "behind", "bothered"],
    "stress": list(STRESS),
    "background": list(BACKGROUND),
    "isolation": list(ISOLATION),
    "pressure": list(PRESSURE),
}


def add_names(parser, flag, known, default):
    def names(text):
        given = text.lower().replace(",", " ").split()
        if not given or set(given) - set(known):
            raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(known)}")
        return given

    parser.add_argument(
        flag,
        type=names,
        nargs="+",
        action="extend",
        metavar="NAME",
        help=f"any of {', '.join(known)} (default: {default})",
    )


def parse():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add_names(parser, "--database", DATABASES, "all that this machine has")
    add_names(parser, "--only", [*ROWS, *PARTS, *GROUPS], "all, but most extras on postgres only")
    who = parser.add_mutually_exclusive_group()
    add_names(who, "--contender", CONTENDERS, "all; the table has peers on postgres only")
    who.add_argument("--no-peers", action="store_true", help="short for --contender actors")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    parser.add_argument("--scale", type=float, default=1, help="this share of every size, up to 1")
    parser.add_argument("--results", type=Path, default=figures.RESULTS, metavar="FOLDER")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1.")
    if not 0 < options.scale <= 1:
        parser.error("--scale must be more than 0 and at most 1.")
    for flag in "database", "only", "contender":
        given = [name for names in getattr(options, flag) or [] for name in names]
        names = [name for group in given for name in GROUPS.get(group, [group])]
        setattr(options, flag, list(dict.fromkeys(names)))
    options.contender = ["actors"] if options.no_peers else options.contender or list(CONTENDERS)
    return options


def main():
    options = parse()
    failed = []
    for name in options.database or DATABASES:
        try:
            databases.require(name)
        except Unavailable as missing:
            if options.database:
                sys.exit(f"Cannot run on {name}: {missing}.")
            print(f"Skipped {name}: {missing}.")
            continue
        # Django can be set up only once in a process.
        context = multiprocessing.get_context("spawn")
        process = context.Process(target=session.run, args=[name, options])
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"Not everything could be measured on {', '.join(failed)}.")


if __name__ == "__main__":
    main()
