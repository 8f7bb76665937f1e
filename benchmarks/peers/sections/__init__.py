"""Each module here is a section of the comparison, and its docstring's first line says what it times. It has:

- `PEERS`, the libraries that it can time beside nkern;
- `Case`, a NamedTuple of strings and numbers, of which the first is the device;
- `add_options(add)`, which declares its options with argparse's `add_argument`;
- `cases(options)`, in the order in which to measure them;
- `measure(case, peers)`, which runs in a worker, checks the results, and returns a dict of figures for the record;
- `report(results)`, which yields tables and charts from each case's figures;
- optionally `warm_up(case, peers)`, which compiles what `measure` needs. It runs in many processes at once.
"""

import importlib
import pkgutil
from typing import Any

NAMES = [module.name for module in pkgutil.iter_modules(__path__)]


def named(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")
