"""The templating step, which makes one shader of the files in templates/, kernels/ and primitives/.

    ${expression}                       the value of a Python expression
    #if expression, #elif, #else, #end
    #for name in expression, #end
    #include expression                 another file, by its path without ".wgsl"

Then functions that `main` does not reach are dropped, so one file can hold kernels with different operands.
Last, a loop written `for (var j = 0u; j < N; j++) {`, with N a literal or a constant, is unrolled. wgpu puts a guard
against hangs in every loop, and an array stays in registers only if a driver sees through that to constant indices.
A loop that should stay one is written with `!=`.

wgpu also clamps every index that is not a constant, and NVIDIA's driver keeps each clamp. So arrays in workgroup memory
are nested, with an axis of its own for what an unrolled loop counts.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_SHADERS = Path(__file__).parents[1]
_VALUE = re.compile(r"\$\{(.*?)\}")
_FUNCTION = re.compile(r"^fn (\w+)\(.*?^\}\n", re.MULTILINE | re.DOTALL)
_CALL = re.compile(r"(\w+)\(")
_CONSTANT = re.compile(r"^const (\w+) = (\d+)u;", re.MULTILINE)
_LOOP = re.compile(
    r"^( +)for \(var (\w+) = (\d+)u; \2 < (\d+u|[A-Z_]+); \2\+\+\) \{\n((?:\1 .*\n)*)\1\}\n", re.MULTILINE
)

Names = dict[str, Any]


def render(path: str, names: Names) -> str:
    text = _reachable("".join(f"{line}\n" for line in _expand(_lines(path), names)))
    return _unrolled(text, dict(_CONSTANT.findall(text)))


@functools.cache
def _lines(path: str) -> list[str]:
    lines = (_SHADERS / f"{path}.wgsl").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.lstrip().startswith("//")]


def _expand(lines: Iterable[str], names: Names) -> Iterator[str]:
    rest = iter(lines)
    for line in rest:
        word, _, argument = line.strip().partition(" ")
        if word == "#if":
            taken = (body for test, body in _branches(argument, rest) if _value(test, names))
            yield from _expand(next(taken, []), names)
        elif word == "#for":
            name, _, items = argument.partition(" in ")
            [(_, body)] = _branches(items, rest)
            for item in _value(items, names):
                yield from _expand(body, names | {name: item})
        elif word == "#include":
            yield from _expand(_lines(_value(argument, names)), names)
        else:
            yield _VALUE.sub(lambda match: str(_value(match[1], names)), line)


def _branches(first_test: str, rest: Iterator[str]) -> list[tuple[str, list[str]]]:
    """Each test of the block that has just opened, with its lines. The block's `#end` is consumed."""
    branches: list[tuple[str, list[str]]] = [(first_test, [])]
    depth = 0
    for line in rest:
        word, _, argument = line.strip().partition(" ")
        depth += (word in ("#if", "#for")) - (word == "#end")
        if depth < 0:
            return branches
        if depth == 0 and word in ("#elif", "#else"):
            branches.append((argument or "True", []))
        else:
            branches[-1][1].append(line)
    raise SyntaxError(f"the block that opens with {first_test!r} has no #end")


def _value(expression: str, names: Names) -> Any:
    return eval(_compiled(expression), dict(names))


@functools.cache
def _compiled(expression: str) -> Any:
    return compile(expression, "<shader>", "eval")


def _reachable(text: str) -> str:
    bodies = {match[1]: match[0] for match in _FUNCTION.finditer(text)}
    reached, fresh = set(), {"main"}
    while fresh:
        reached |= fresh
        fresh = {name for caller in fresh for name in _CALL.findall(bodies[caller]) if name in bodies} - reached
    return _FUNCTION.sub(lambda match: match[0] if match[1] in reached else "", text)


def _unrolled(text: str, constants: dict[str, str]) -> str:
    def copies(loop: re.Match[str]) -> str:
        indent, counter, start, stop, body = loop.groups()
        body = _unrolled(body, constants)
        turns = range(int(start), int(constants.get(stop, stop.removesuffix("u"))))
        return "".join(f"{indent}{{\n{indent}  const {counter} = {turn}u;\n{body}{indent}}}\n" for turn in turns)

    return _LOOP.sub(copies, text)
