"""asv's pages load their JavaScript from other sites. With npm they get copies, and so work without a network."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

_PACKAGES = (
    "jquery@3.3.1",
    "flot@0.8.3",
    "flot-orderbars@1.0.0",
    "stupid-table-plugin@1.1.3",
    "blueimp-md5@2.19.0",
    "bootstrap@3.1.1",
)
_LINK = re.compile(r'(?P<attribute>src|href)="https://[^"]*/(?P<name>[^"/]+)" integrity="[^"]*"')


def bundle(pages: Path, store: Path) -> None:
    """The packages are fetched once, into `store`."""
    modules, index = store / "node_modules", pages / "index.html"
    if not (modules.is_dir() or _fetch(store)):
        print("npm did not fetch the pages' libraries, so the browser will need a network.", file=sys.stderr)
        return
    shutil.copytree(modules, pages / "libraries", dirs_exist_ok=True)

    def local(link: re.Match[str]) -> str:
        names = link["name"], link["name"].replace(".min.", ".")
        found = next((path for name in names for path in sorted((pages / "libraries").rglob(name))), None)
        return f'{link["attribute"]}="{found.relative_to(pages).as_posix()}"' if found else link[0]

    index.write_text(_LINK.sub(local, index.read_text("utf-8")), "utf-8")


def _fetch(store: Path) -> bool:
    npm, quietly = shutil.which("npm"), ("--silent", "--no-audit", "--no-fund", "--fetch-retries=0")
    return bool(npm) and not subprocess.call(
        [npm, "install", "--ignore-scripts", *quietly, "--prefix", store, *_PACKAGES]
    )
