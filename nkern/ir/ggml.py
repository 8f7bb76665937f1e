"""ggml's blocks, and how they become the planes that formats.py describes."""

from collections.abc import Iterator

import numpy as np

from nkern.core.dtypes import FLOAT16, UINT8

_STEP_BYTES = 1 << 18  # So that a step's temporaries stay in the cache.


def _block(**sizes: int) -> np.dtype:
    return np.dtype([(name, f"V{size}") for name, size in sizes.items()])


BLOCKS = {
    "q4_0": _block(scales=2, codes=16),
    "q4_1": _block(scales=2, offsets=2, codes=16),
    "q5_0": _block(scales=2, high=4, codes=16),
    "q5_1": _block(scales=2, offsets=2, high=4, codes=16),
    "q8_0": _block(scales=2, codes=32),
    "iq4_nl": _block(scales=2, codes=16),
    "q4_k": _block(super_scales=2, super_offsets=2, scales=12, codes=128),
    "q5_k": _block(super_scales=2, super_offsets=2, scales=12, high=32, codes=128),
    "q6_k": _block(codes=128, high=64, scales=16, super_scales=2),
}
"""The bytes of each field, which is named for the plane that it goes to."""


def repack(blocks: np.ndarray, format: str, planes: dict[str, np.ndarray]) -> None:
    """Fill `planes` from `blocks`, uint8 (N, bytes a row), a few rows at a time."""
    step = max(_STEP_BYTES // max(blocks.shape[1], 1), 1)
    for start in range(0, len(blocks) if blocks.size else 0, step):
        records = np.ascontiguousarray(blocks[start : start + step]).reshape(-1).view(BLOCKS[format])
        fields = {name: records[name].copy().view(UINT8) for name in BLOCKS[format].names or ()}
        for name, plane in (fields | dict(_reordered(fields, format))).items():
            planes[name][start : start + step].reshape(-1).view(UINT8)[:] = plane.reshape(-1).view(UINT8)


def _reordered(fields: dict[str, np.ndarray], format: str) -> Iterator[tuple[str, np.ndarray]]:
    """The planes that are not just their fields, one block after another."""
    if format == "q8_0":
        yield "codes", fields["codes"] ^ 128
    elif format == "q6_k":
        yield "codes", _in_order(fields["codes"], bits=4, apart=64)
        yield "high", _in_order(fields["high"], bits=2, apart=32)
        yield "scales", fields["scales"] ^ 128
    elif format in ("q4_k", "q5_k"):
        yield "codes", _in_order(fields["codes"], bits=4, apart=32)
        yield from zip(("scales", "offsets"), _six_bit_pairs(fields["scales"]))
        yield "super_offsets", -fields["super_offsets"].view(FLOAT16)
        if format == "q5_k":
            yield "high", _in_order(fields["high"], bits=1, apart=32)
    else:
        yield "codes", _in_order(fields["codes"], bits=4, apart=16)


def _in_order(packed: np.ndarray, bits: int, apart: int) -> np.ndarray:
    """Neighbours share a byte, given bytes whose codes of so many `bits` are those of weights so far `apart`."""
    count = 8 // bits
    words, run = packed.view(f"<u{count}"), f"V{apart // count}"
    # One product gathers the low bits of each of a word's bytes in its top byte.
    mask = sum(((1 << bits) - 1) << 8 * i for i in range(count))
    gather = sum(1 << 8 * (count - 1 - i) + bits * i for i in range(count))
    runs = [((words >> bits * i & mask) * gather >> 8 * (count - 1)).astype(UINT8).view(run) for i in range(count)]
    return np.stack(runs, 1)


def _six_bit_pairs(packed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eight scales and eight offsets from each twelve bytes. The last four of each have their top two bits above the
    first four's six, and their low four bits in the last four bytes."""
    scales, offsets, rest = packed.view("<u4").reshape(-1, 3).T

    def eight(first: np.ndarray, low: np.ndarray) -> np.ndarray:
        return np.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], 1)

    return eight(scales, rest), eight(offsets, rest >> 4)
