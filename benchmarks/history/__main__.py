"""Measure nkern's commits with the asv suite. docs/benchmarks.md describes each command."""

import argparse
import contextlib
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from benchmarks import ROOT, Refusal, commits
from benchmarks.history import cases, compare
from benchmarks.record import Case, Record
from benchmarks.suite.base import DEVICES
from benchmarks.worker import Worker

_REFUSED = 2
_INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return 0 if arguments.run(arguments) else 1
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return _REFUSED
    except KeyboardInterrupt:
        return _INTERRUPTED


def _dashboard(arguments: argparse.Namespace) -> bool:
    from benchmarks.history.dashboard import Dashboard  # The other commands do without asv.

    dashboard, chosen = Dashboard(), cases.matching(arguments.bench)
    wanted = [commit for span in arguments.commits for commit in commits.in_range(span)]
    for path in arguments.add:
        dashboard.add(Record.load(path))
    for commit in dict.fromkeys(wanted):
        print(commits.title(commit), flush=True)
        with commits.exported(commit) as tree:
            dashboard.add(_measure(tree, commit, chosen, arguments.machine))
    dashboard.publish()
    print(f"The pages are in {dashboard.pages}", flush=True)
    if arguments.serve:
        dashboard.serve(arguments.port)
    return True


def _compare(arguments: argparse.Namespace) -> bool:
    chosen = compare.costs_among(cases.matching(arguments.bench))
    if not chosen:
        raise Refusal("shares and FLOP/s are not compared, as they follow from a time: choose track_time")
    with commits.tree_of(arguments.old) as (old_tree, old), commits.tree_of(arguments.new) as (new_tree, new):
        print(f"old: {old}\nnew: {new}", flush=True)
        with compare.worker_for(old_tree) as before, compare.worker_for(new_tree) as after:
            record = Record.start(after, (case.parameters[0] for case in chosen), arguments.json, old=old, new=new)
            compare.compare(before, after, chosen, 1 + arguments.limit / 100, record)
    return compare.report(record.outcomes)


def _record(arguments: argparse.Namespace) -> bool:
    if not os.access(arguments.file.parent, os.W_OK) or arguments.file.is_dir():
        raise Refusal(f"cannot write {arguments.file}")
    try:
        commit = arguments.commit or commits.resolve("HEAD")
    except Refusal:
        raise Refusal("git cannot say which commit this is: give its hash with --commit") from None
    return not _measure(ROOT, commit, cases.matching(arguments.bench), arguments.machine, arguments.file).failures


def _measure(tree: Path, commit: str, chosen: list[Case], machine: str, path: Path | None = None) -> Record:
    about = {"machine": machine, "commit": commit, "source_digest": commits.source_digest(tree)}
    versions = {case.benchmark: cases.class_of(case).version for case in chosen}
    with Worker(tree) as worker:
        record = Record.start(worker, DEVICES, path, **about, benchmarks=versions)
        record.measure(worker, chosen, cases.job)
    return record


def _check(arguments: argparse.Namespace) -> bool:
    """Shaders compile much sooner than Numba's kernels, so WebGPU takes the many cases if it is there."""
    with Worker() as worker:
        record = Record.start(worker, DEVICES, None)
        quickest = "webgpu" if "webgpu" in record.devices else "cpu"
        chosen = [case for device in record.devices for case in cases.sampled(device, widely=device == quickest)]
        record.measure(worker, chosen, partial(cases.job, rounds=1, tiny=True))
    return not record.failures


def _percentage(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _machine(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise argparse.ArgumentTypeError(f"{name!r} names a folder, so it must be letters, digits, '.', '_' and '-'")
    return name


def _parser() -> argparse.ArgumentParser:
    choice, machine = argparse.ArgumentParser(add_help=False), argparse.ArgumentParser(add_help=False)
    choice.add_argument("-b", "--bench", action="append", default=[], metavar="REGEX", help="only these, as in asv")
    machine.add_argument("--machine", type=_machine, default=platform.node(), help="default: %(default)s")
    parser = argparse.ArgumentParser(prog="python -m benchmarks.history", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[..., bool], summary: str, *parents: argparse.ArgumentParser) -> Callable[..., object]:
        added = commands.add_parser(run.__name__.lstrip("_"), help=summary, description=summary, parents=parents)
        added.set_defaults(run=run)
        return added.add_argument

    add = command(_dashboard, "Measure commits, and serve all the results so far.", choice, machine)
    add("commits", nargs="*", help="commits, or ranges such as main~5..main")
    add("--add", action="append", default=[], type=Path, metavar="FILE", help="a record from another machine")
    add("--port", type=int, default=8080, help="on loopback (default: %(default)s)")
    add("--no-serve", dest="serve", action="store_false", help="only write the pages")

    add = command(_compare, "Exit with 1 if the new commit has regressed.", choice)
    add("old", help="a commit, or a folder that holds its nkern")
    add("new", nargs="?", help="likewise (default: the working tree)")
    add("--json", type=Path, metavar="FILE", help="also record each case's two figures here")
    add("--limit", type=_percentage, default=15, metavar="PERCENT", help="the rise allowed (default: %(default)s)")

    add = command(_record, "Measure the working tree, for a dashboard on another machine.", choice, machine)
    add("file", type=Path)
    add("--commit", metavar="HASH", help="the commit that this is a copy of (default: git's HEAD)")

    command(_check, "Run each benchmark on tiny inputs, for errors only.")
    return parser


if __name__ == "__main__":
    sys.exit(main())
