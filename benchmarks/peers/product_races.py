"""Races a matrix product against its peer, in a worker process. Only the races that have torch in them import it."""

import functools
import math

import numpy as np

import nkern as nk
from benchmarks.peers.products import Product, Race, Shape
from nkern.arrays.adapters import AnyArray
from nkern.bench.matmul import Layer, Weights
from nkern.bench.problem import WrongResult
from nkern.bench.timer import Rig
from nkern.bench.workloads import Call
from nkern.core.strides import ceil_div
from nkern.matrices import FORMATS

_PEER_SLACK = 8  # Unfused steps round each of their results, and cuBLAS may round partial sums.
_GRAPH_FLOPS, _GRAPH_CALLS = 1e11, 16  # A graph with either runs for long enough to hide its own launch.


def compile_kernels(product: Product) -> None:
    """Put the product's kernels in the disk cache. Every size may have a say in which they are."""
    zeros = functools.partial(nk.zeros, dtype=product.dtype, device=product.device)
    (columns, depth), kind = product.shape, next((kind for kind in FORMATS if product.format == kind._FORMAT), None)
    if kind:
        parts = [zeros(shape, dtype=dtype) for dtype, shape in kind._expected(columns, depth, 64).values()]
        weight = kind(*parts, *[product.shape] * (kind is nk.NF4Matrix))
    else:
        weight = zeros(product.shape)
    x = zeros((product.rows, depth))
    if product.format == "fused":
        nk.linear(x, weight, zeros(columns), activation="gelu", residual=zeros((product.rows, columns)))
    else:
        nk.linear(x, weight)
    nk.synchronize(product.device)


def race(product: Product) -> Race:
    ours = _layer(product, product.weight)
    seconds, peer_seconds = (_beside_a_copy if product.device == "webgpu" else _beside_torch)(product, ours)
    return Race(seconds, ours.nbytes, ours.flops, peer_seconds)


def _beside_a_copy(product: Product, ours: Layer) -> tuple[float, float]:
    copy, moved = _fastest_copy(ours.rig)
    call, y = ours.checked()
    seconds = ours.rig.race({"ours": call, "copy": copy})
    ours.check(y)
    return seconds["ours"], seconds["copy"] * ours.nbytes / moved


def _beside_torch(product: Product, ours: Layer) -> tuple[float, float | None]:
    """A peer that refuses the product or gets it wrong is left out. Ours is still worth timing then."""
    theirs = ours if product.weight == product.dtype else _layer(product, product.dtype)
    entrants = {"ours": (ours, *ours.checked())}
    for name, call in _peers(theirs).items():
        try:
            theirs.check(y := call(), _PEER_SLACK)
        except (RuntimeError, WrongResult):
            continue
        entrants[name] = theirs, call, y
    if product.device == "cuda":
        seconds = _race_graphs(ours.rig, entrants)
    else:
        seconds = ours.rig.race({name: call for name, (_, call, _) in entrants.items()})
    ours.check(entrants["ours"][2])
    return seconds.pop("ours"), min(seconds.values(), default=None)


def _race_graphs(rig: Rig, entrants: dict[str, tuple[Layer, Call, AnyArray]]) -> dict[str, float]:
    """Each graph goes round its weights a whole number of times."""
    from benchmarks.peers.torch_rigs import recorded

    replays, lengths = {}, {}
    for name, (layer, call, y) in entrants.items():
        copies, least = len(layer.weights.copies), min(math.ceil(_GRAPH_FLOPS / layer.flops), _GRAPH_CALLS)
        lengths[name] = copies * ceil_div(least, copies)
        replays[name] = recorded(call, lengths[name])
        y.zero_()  # Whatever it holds after the race, a graph wrote.
    return {name: seconds / lengths[name] for name, seconds in rig.race(replays).items()}


def _peers(layer: Layer) -> dict[str, Call]:
    """The fastest plain ways to get the layer's result. Like ours, they write to memory that is ready for it."""
    import torch

    from benchmarks.peers.torch_rigs import as_tensor

    torch.set_float32_matmul_precision("highest")
    x, turns, (bias, activation, residual) = as_tensor(layer.x), layer.weights.turns, layer.epilogue
    y = x.new_empty((len(x), layer.weights.shape[0]))
    tensors = {id(weight): as_tensor(weight) for weight in layer.weights.copies}
    if activation:
        bias, residual = as_tensor(bias), as_tensor(residual)
        activate = getattr(torch.nn.functional, activation)
        return {"torch": lambda: activate(torch.addmm(bias, x, tensors[id(next(turns))].T, out=y)).add_(residual)}

    def by_vector(vector: torch.Tensor = x[0], out: torch.Tensor = y[0]) -> torch.Tensor:
        torch.mv(tensors[id(next(turns))], vector, out=out)
        return y

    def by_matrix() -> torch.Tensor:
        return torch.mm(x, tensors[id(next(turns))].T, out=y)

    peers: dict[str, Call] = {"torch": by_vector if len(x) == 1 and not x.is_cuda else by_matrix}
    if x.dtype == torch.float32 and not x.is_cuda:
        out = np.empty(y.shape, np.float32)
        peers["numpy"] = lambda: np.matmul(layer.x, next(turns).T, out=out)
    return peers


def _layer(product: Product, form: str) -> Layer:
    weights = _weights(product.device, product.shape, form)
    return Layer(weights, product.rows, product.dtype, fused=product.format == "fused")


@functools.lru_cache(2)
def _weights(device: str, shape: Shape, form: str) -> Weights:
    return Weights(_rig(device), shape, form)


@functools.cache
def _rig(device: str) -> Rig:
    if device == "webgpu":
        from benchmarks.peers.webgpu_rig import EncodedRig

        return EncodedRig(device)
    from benchmarks.peers.torch_rigs import BlasRig, CudaRig

    return CudaRig(device) if device == "cuda" else BlasRig(device)


@functools.cache
def _fastest_copy(rig: Rig) -> tuple[Call, int]:
    """A copy too large for the caches, and the bytes that it reads and writes."""
    row = np.random.default_rng(0).standard_normal((1, 1024), np.float32)
    x = rig.gather(row, np.zeros(rig.uncached_bytes // row.nbytes, np.int64))
    seconds = rig.race({copy: copy for copy in rig.copies(x)})
    return min(seconds, key=seconds.__getitem__), 2 * rig.uncached_bytes
