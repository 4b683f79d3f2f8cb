"""The command line."""

import argparse
from pathlib import Path

from . import bundle
from .pack import pack
from .run import run


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks highwater on a machine that has a GPU and no Rust.")
    commands = parser.add_subparsers(dest="command", required=True)

    packing = commands.add_parser("pack", help="build the bundle, in the repository")
    packing.add_argument("--output", type=Path, metavar="FILE", help=f"[default: target/{bundle.NAME}.tar.gz]")
    packing.add_argument("--without-pytorch", action="store_true", help="leave out the other allocators")
    packing.add_argument("--dev", action="store_true", help="do not optimise, which makes the times meaningless")

    running = commands.add_parser(
        "run",
        help="run the checks, from the unpacked bundle",
        epilog="Exit status: 0 no check failed, 1 a check failed, 2 could not start, 3 every check was skipped.",
    )
    running.add_argument(
        "--report", type=Path, default=Path("hardware-report.txt"), metavar="FILE", help="[default: %(default)s]"
    )
    running.add_argument("--only", action="append", metavar="TEXT", help="run the checks with this in their names")
    running.add_argument("--exhaust", action="store_true", help="also fill the card until it runs out")

    given = parser.parse_args()
    try:
        if given.command == "pack":
            pack(given.output, is_optimised=not given.dev, with_pytorch=not given.without_pytorch)
            return 0
        return run(given.report, given.only or [""], may_exhaust=given.exhaust)
    except (bundle.Refusal, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
