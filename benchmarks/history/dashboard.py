"""Keeps records as asv's results, and has asv turn those into pages."""

import contextlib
import functools
import re
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from asv.benchmarks import Benchmarks
from asv.commands.publish import Publish
from asv.config import Config
from asv.environment import get_environments
from asv.machine import Machine
from asv.repo import NoRepository
from asv.results import Results, iter_results

from benchmarks import ROOT, Refusal, commits
from benchmarks.history import plugin
from benchmarks.record import Record

_LOOPBACK = "127.0.0.1"
_ENVIRONMENT = "existing"


class Dashboard:
    def __init__(self, folder: Path | None = None) -> None:
        """Its files go in `folder`, or else where asv.conf.json says."""
        self._config = config = Config.load(str(ROOT / "asv.conf.json"))
        for setting in ("repo", "benchmark_dir", "env_dir", "results_dir", "html_dir"):
            setattr(config, setting, str(ROOT / getattr(config, setting)))
        if folder:
            config.results_dir, config.html_dir = str(folder / "results"), str(folder / "html")
        self.pages = Path(config.html_dir)

    @functools.cached_property
    def benchmarks(self) -> Benchmarks:
        """The suite as asv finds it."""
        environments = list(get_environments(self._config, [_ENVIRONMENT]))
        return Benchmarks.discover(self._config, NoRepository(), environments, [None])

    def add(self, record: Record) -> None:
        """Its figures replace those of the same machine and commit, and the others stay."""
        commit, outcomes = self._commit_of(record), record.outcomes
        machine = Machine()
        vars(machine).update(description := _describe(record))
        machine.save(self._config.results_dir)
        date = 1000 * int(commits.git("log", "-1", "--format=%at", commit))
        python, versions = record.versions["Python"].rpartition(".")[0], record.about["benchmarks"]
        results = Results(description | {"python": python}, {}, commit, date, python, _ENVIRONMENT, {})
        results.load_data(self._config.results_dir)
        for name in versions.keys() & self.benchmarks.keys():
            benchmark = self.benchmarks[name] | {"version": versions[name]}
            cases = plugin.cases_of(benchmark)
            present = [index for index, case in enumerate(cases) if case in outcomes]
            results.add_result(benchmark, plugin.as_result(cases, outcomes), selected_idx=present)
        results.save(self._config.results_dir)

    def publish(self) -> None:
        if not any(iter_results(self._config.results_dir)):
            raise Refusal("there are no results yet: name some commits, such as main~5..main")
        self.benchmarks.save()
        Publish.run(self._config, pull=False)

    def serve(self, port: int) -> None:
        """asv's own server would listen on every interface."""
        try:
            server = ThreadingHTTPServer((_LOOPBACK, port), functools.partial(_QuietHandler, directory=self.pages))
        except (OSError, OverflowError) as error:
            raise Refusal(f"cannot serve on port {port} ({error}): the results are kept, so try another") from None
        print(f"Serving at http://{_LOOPBACK}:{server.server_port}/ until Ctrl-C", flush=True)
        with server, contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()

    @staticmethod
    def _commit_of(record: Record) -> str:
        if "commit" not in record.about:
            raise Refusal("the record is not from the record command")
        commit = commits.resolve(record.about["commit"])
        with commits.exported(commit) as tree:
            if commits.source_digest(tree) != record.about["source_digest"]:
                raise Refusal(f"the record from {record.about['machine']} measured other source than {commit[:8]}'s")
        return commit


def _describe(record: Record) -> dict[str, str]:
    """The dashboard draws a line for each distinct description, so this leaves out what an upgrade changes."""
    models = {name: re.split(r",| \(", description)[0] for name, description in record.devices.items()}
    cpu, gpu = models.pop("cpu"), "; ".join(dict.fromkeys(models.values())) or "none"
    return record.machine | {"machine": record.about["machine"], "cpu": cpu, "gpu": gpu}


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments: object) -> None:
        """The pages ask for a graph of every benchmark, and many have none."""
