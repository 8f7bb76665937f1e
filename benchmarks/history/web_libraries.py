"""asv's pages load their JavaScript from other sites. With npm they get copies, and so work without a network."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

_FILES = {
    "jquery@3.3.1": "dist/jquery.js",
    "flot@0.8.3": "jquery.flot*.js",
    "flot-orderbars@1.0.0": "js/*.js",
    "stupid-table-plugin@1.1.3": "stupidtable.js",
    "blueimp-md5@2.19.0": "js/md5.js",
    "bootstrap@3.1.1": "dist/*/bootstrap.*",
}
_LINK = re.compile(r'"https://[^"]*/(?P<stem>[^"/]+?)(-[\d.]+)?(\.min)?(?P<suffix>\.js|\.css)" integrity="[^"]*"')


def bundle(pages: Path, store: Path) -> None:
    """The packages are fetched once, into `store`."""
    modules, index = store / "node_modules", pages / "index.html"
    if not (modules.is_dir() or _fetch(store)):
        print("npm did not fetch the pages' libraries, so the browser will need a network.", file=sys.stderr)
        return
    files = {
        path.name: path
        for package, pattern in _FILES.items()
        for path in (modules / package.partition("@")[0]).glob(pattern)
    }

    def copied(link: re.Match[str]) -> str:
        name = link["stem"] + link["suffix"]
        if name not in files:
            return link[0]
        shutil.copy(files[name], pages)
        return f'"{name}"'

    index.write_text(_LINK.sub(copied, index.read_text("utf-8")), "utf-8")


def _fetch(store: Path) -> bool:
    npm, quietly = shutil.which("npm"), ("--silent", "--no-audit", "--no-fund", "--fetch-retries=0")
    return bool(npm) and not subprocess.call([npm, "install", "--ignore-scripts", *quietly, "--prefix", store, *_FILES])
