"""Time nkern beside the peers that are installed. Every result is checked. `SECTION --help` gives its options."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import Refusal, commits
from benchmarks.peers import publish, sections
from benchmarks.peers.options import positive
from benchmarks.record import Case, Record
from benchmarks.worker import Job, Worker, side_by_side

_PROGRAM = "python -m benchmarks.peers"
_CHANGING_NO_FIGURE = r"\s--(json|publish|jobs|patience)[ =]('[^']*'|\S+)"

# Otherwise glibc maps each large result afresh, and torch, which asks for no huge pages, times page faults.
_NO_PAGE_FAULTS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


class Run:
    """One section on one device, as a command line asks for it."""

    def __init__(self, argv: Sequence[str]) -> None:
        self.options = options = _parser(argv[0] if argv else "").parse_args(argv)
        self.section = sections.named(options.section)
        self.peers = [
            peer for peer in self.section.PEERS if peer.name in options.peers and peer.runs_on(options.device)
        ]
        self.cases = [Case(options.section, case) for case in self.section.cases(options)]
        if not self.cases:
            raise Refusal("these options leave no case to measure")
        self._command = re.sub(_CHANGING_NO_FIGURE, "", f"{_PROGRAM} {shlex.join(argv)}")

    def worker(self, tree: Path) -> Worker:
        environment = _NO_PAGE_FAULTS if self.options.device == "cpu" else {}
        return Worker(tree, environment=environment, patience=self.options.patience)

    def warm_ups(self) -> list[Job]:
        return [self._job(self.section.warm_up, case) for case in self.cases if hasattr(self.section, "warm_up")]

    def measure(self, worker: Worker) -> Record:
        device, packages = self.options.device, [peer.package for peer in self.peers]
        record = Record.start(worker, [device], self.options.json, packages, command=self._command)
        if device not in record.devices:
            raise Refusal(f"there is no {device} here: `nkern info` says why")
        record.measure(worker, self.cases, partial(self._job, self.section.measure))
        return record

    def _job(self, function: Callable[..., Any], case: Case) -> Job:
        return partial(function, case.parameters, [peer.name for peer in self.peers])


def main(argv: Sequence[str]) -> int:
    try:
        run = Run(argv)
        options = run.options
        with commits.tree_of(options.commit) as (tree, _), run.worker(tree) as worker:
            if (jobs := options.jobs or (os.cpu_count() if options.device == "cuda" else 1)) > 1:
                side_by_side((run.worker(tree) for _ in range(jobs)), run.warm_ups())
            record = run.measure(worker)
        print(publish.page(record))
        if options.publish:
            publish.publish(record, options.publish)
    except (Refusal, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return int(record.failures > 0)


def _parser(name: str) -> argparse.ArgumentParser:
    """Only the section that is named is imported, as it may need a library that is not installed."""
    parser = argparse.ArgumentParser(prog=_PROGRAM, description=__doc__)
    commands = parser.add_subparsers(dest="section", required=True)
    parsers = {each: commands.add_parser(each) for each in sections.NAMES}
    if name in parsers:
        section, add = sections.named(name), parsers[name].add_argument
        parsers[name].description, peers = section.__doc__, [peer.name for peer in section.PEERS]
        add("--device", required=True, choices=("cpu", "cuda", "webgpu"))
        add("--peers", nargs="*", choices=peers, default=peers, help="default: all that are installed")
        add("--commit", help="or a folder that holds its nkern (default: the working tree)")
        add("--jobs", type=positive, help="processes that compile first (default: on CUDA, one for each core)")
        add("--patience", type=positive, default=600, metavar="SECONDS", help="for one case (default: %(default)s)")
        add("--json", type=Path, metavar="FILE", help="record each figure and failure here, as it comes")
        add("--publish", type=publish.page_name, metavar="PAGE", help="write docs/results/PAGE.md and its charts")
        section.add_options(parsers[name].add_argument_group(name).add_argument)
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
