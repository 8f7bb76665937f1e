"""Turn runs that `benchmarks.peers --json` recorded, perhaps on another machine, into pages of docs/results."""

import argparse
import re
from pathlib import Path

from benchmarks import ROOT, Refusal
from benchmarks.peers import sections
from benchmarks.peers.report import Chart, Table
from benchmarks.record import Record


def page_name(name: str) -> str:
    if not re.fullmatch(r"[\w-]+", name):
        raise argparse.ArgumentTypeError(f"{name!r} names a page, so it must be letters, digits, '_' and '-'")
    return name


def page(record: Record, images: list[str] | None = None) -> str:
    """The record's tables in Markdown, under what they were measured on."""
    name, (device, *_) = next(iter(record.outcomes))
    hardware = [f"- {'Device' if each == device else 'Host'}: {what}" for each, what in record.devices.items()]
    versions = ", ".join(f"{package} {version}" for package, version in record.versions.items())
    heading = [
        f"# {sections.named(name).__doc__.partition('.')[0]}: {device}",
        "\n".join([*sorted(hardware), f"- Software: {versions}"]),
        f"```sh\n{record.about['command']}\n```",
    ]
    tables = [str(part) for part in _parts(record) if isinstance(part, Table) and part.cells]
    return "\n\n".join([*heading, *(images or []), *tables]) + "\n"


def publish(record: Record, name: str, docs: Path = ROOT / "docs") -> None:
    """Replace the page of that name, and its charts."""
    from benchmarks.peers.charts import draw

    if "command" not in record.about or not any(outcome.value for outcome in record.outcomes.values()):
        raise Refusal(f"the record for {name} has no figures from benchmarks.peers")
    if record.failures:
        raise Refusal(f"{record.failures} measurements for {name} failed, expected none in a run to publish")
    for folder in ("results", "figures"):
        (docs / folder).mkdir(exist_ok=True)
    for stale in docs.glob(f"figures/{name}.*.svg"):
        stale.unlink()
    images = []
    for chart in _parts(record):
        if isinstance(chart, Chart) and chart.panels:
            draw(chart, docs / (file := f"figures/{name}.{chart.across}.svg"))
            images.append(f"![{chart.title}, against {chart.across}](../{file})")
    (docs / f"results/{name}.md").write_text(page(record, images), "utf-8")


def _parts(record: Record) -> list[Table | Chart]:
    section = sections.named(next(iter(record.outcomes)).benchmark)
    results = {section.Case(*case.parameters): found.value for case, found in record.outcomes.items() if found.value}
    return list(section.report(results)) if results else []


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.publish", description=__doc__)
    parser.add_argument("records", nargs="+", type=Path, metavar="PAGE.jsonl", help="each names its page")
    try:
        for path in parser.parse_args().records:
            publish(Record.load(path), page_name(path.stem))
    except (OSError, Refusal, argparse.ArgumentTypeError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
