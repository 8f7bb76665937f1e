"""The repository's commits, and the package as each of them had it."""

import compileall
import contextlib
import hashlib
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import ROOT, Refusal


def git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True)
    except FileNotFoundError:
        raise Refusal("git is not installed") from None
    if done.returncode:
        raise Refusal(f"git {arguments[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


def resolve(name: str) -> str:
    try:
        return git("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    except Refusal as error:
        raise Refusal(f"cannot find the commit {name!r} ({error})") from None


def in_range(span: str) -> list[str]:
    """Oldest first. A name that is not a range stands for its one commit."""
    if ".." not in span:
        return [resolve(span)]
    commits = git("rev-list", "--first-parent", "--reverse", "--end-of-options", span, "--").split()
    if not commits:
        raise Refusal(f"{span} holds no commits, expected OLDER..NEWER")
    return commits


def title(commit: str) -> str:
    return git("log", "-1", "--format=%h %s", commit)


@contextlib.contextmanager
def exported(commit: str) -> Iterator[Path]:
    """A folder that holds the commit's `nkern`."""
    with tempfile.TemporaryDirectory(prefix="nkern-") as folder:
        archive = f"{folder}/nkern.tar"
        git("archive", "--output", archive, commit, "nkern")
        subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
        compileall.compile_dir(folder, quiet=2)
        yield Path(folder)


@contextlib.contextmanager
def tree_of(name: str | None) -> Iterator[tuple[Path, str]]:
    """A folder that holds a version's `nkern`, and its title. `name` is a commit, a folder, or None for this tree."""
    if name is None:
        yield ROOT, "the working tree"
        return
    try:
        commit = resolve(name)
    except Refusal as refusal:
        folder = Path(name).resolve()
        if folder.name == "nkern" and (folder / "__init__.py").exists():
            folder = folder.parent
        if not (folder / "nkern/__init__.py").exists():
            raise Refusal(f"{refusal}, or a folder of that name that holds nkern") from None
        yield folder, str(folder)
    else:
        with exported(commit) as tree:
            yield tree, title(commit)


def source_digest(tree: Path) -> str:
    """Tells one version of the package from another where there is no git."""
    sources = sorted(path for pattern in ("*.py", "*.wgsl") for path in (tree / "nkern").rglob(pattern))
    return hashlib.sha256("".join(source.read_text("utf-8") for source in sources).encode()).hexdigest()
