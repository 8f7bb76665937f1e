"""Gathers the lists of the files in tests/families, which tests/families/__init__.py describes."""

import importlib
import pkgutil
import zlib

from tests import families
from tests.support.checking import F64

_FAMILIES = [importlib.import_module(f"tests.families.{each.name}") for each in pkgutil.iter_modules(families.__path__)]
_SMALL, _SMALLER = 20_000, 8000  # Elements. The simulator takes up to half a minute for some between the two.


def _listed(*names, among=_FAMILIES):
    return [case for family in among for name in names for case in getattr(family, name, [])]


EVERY_OP, OPTIONS, CASES = _listed("EVERY_OP"), _listed("OPTIONS"), _listed("EVERY_OP", "OPTIONS", "CASES")
QUICK = EVERY_OP + [family.TINY[0] for family in _FAMILIES if hasattr(family, "TINY")]


def _is_one_in(count, case):
    """A share of cases that is chosen by name, so that adding a case changes no other's lot."""
    return zlib.crc32(case.name.encode()) % count == 0


def cases_for(target, thorough=False):
    if target == "simulator":
        cases = [case for family in _FAMILIES for case in _simulated(family, thorough)]
    else:
        cases = [case for case in CASES if thorough or target not in case.slow_on]
        if target == "cpu" and not thorough:  # Its compiles are the slowest, and most of the suite's time.
            cases = [case for case in cases if case in EVERY_OP + OPTIONS or _is_one_in(2, case)]
        cases += _listed("LARGE") if thorough or target == "cuda" else []
        for family in _FAMILIES if thorough else []:
            cases += getattr(family, "cross_product", list)()
    return list({case.name: case for case in cases if case.dtype != F64 or target != "webgpu"}.values())


def _simulated(family, thorough):
    if hasattr(family, "TINY"):
        return family.TINY
    small = (case for case in _listed("EVERY_OP", "OPTIONS", "CASES", among=[family]) if case.size <= _SMALL)
    return [case for case in small if thorough or (case.size <= _SMALLER and _is_one_in(3, case))]
