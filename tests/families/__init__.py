"""The cases of each family of ops, in a file that has the name which the family has in `nkern.ir.schema.OPS`.

A file holds the family's subclass of `tests.support.checking.Case`, and lists of cases, which `tests.support.cases`
finds. Only the first is required. Nearly every case costs each target a compilation, so each must earn its place.

- `EVERY_OP`: one small float32 case for each op. These are also given NaN, compiled to PTX and run by `--quick`.
- `OPTIONS`: small cases of the options. These and `EVERY_OP` are differentiated and traced, if the op can be.
- `CASES`: whatever else every target runs: dtypes, shapes, layouts, work in place and empty arrays. The CPU takes
  half of them, unless with `--thorough`.
- `LARGE`: those that only a real GPU runs, unless with `--thorough`.
- `TINY`: those that the simulator runs. Without this list it takes a share of the small ones.
- `cross_product()`: yields those that only `--thorough` runs.
"""
