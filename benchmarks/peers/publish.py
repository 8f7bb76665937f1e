"""Put a run that `benchmarks.peers --json` recorded, perhaps on another machine, into docs/performance.md."""

import argparse
import re
from pathlib import Path

from benchmarks.peers.record import Record

PAGE = Path(__file__).parents[2] / "docs" / "performance.md"


def section(name: str, page: Path = PAGE) -> re.Match[str]:
    """Its text lies between two comments that name it."""
    text = page.read_text("utf-8")
    if found := re.search(rf"<!-- {re.escape(name)} -->\n(.*)<!-- /{re.escape(name)} -->", text, re.DOTALL):
        return found
    raise ValueError(f"{page.name} has no section {name!r}, expected one of {re.findall(r'<!-- /(.*) -->', text)}")


def publish(record: Record, name: str, page: Path = PAGE) -> None:
    """Replace that section's tables and charts."""
    from benchmarks.peers.charts import charts

    if record.failures:
        raise ValueError(f"{len(record.failures)} measurements failed, expected none in a run to publish")
    found, folder = section(name, page), page.with_name("figures")
    figures = {f"{name}.{word}.svg": figure for word, figure in charts(record.bandwidth, record.products)}
    folder.mkdir(exist_ok=True)
    for stale in folder.glob(f"{name}.*.svg"):
        stale.unlink()
    for file, figure in figures.items():
        figure.savefig(folder / file, metadata={"Date": None})
    parts = [
        f"{record.machine}. From `python -m benchmarks.peers {record.arguments}`.",
        *(f"![A chart of the figures below](figures/{file})" for file in figures),
        "```\n{}\n```\n".format("\n\n".join(record.tables())),
    ]
    page.write_text(found.string[: found.start(1)] + "\n\n".join(parts) + found.string[found.end(1) :], "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.publish", description=__doc__)
    parser.add_argument("section")
    parser.add_argument("record", type=Path)
    options = parser.parse_args()
    try:
        publish(Record.load(options.record), options.section)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    except (KeyError, TypeError):
        parser.error(f"{options.record} is not a record of benchmarks.peers")


if __name__ == "__main__":
    main()
