"""A transformer's layers, on tokens that are packed as rows. The residual stream is float32."""

from typing import Any

import numpy as np

import nkern as nk
from nkern.core.dtypes import FLOAT32, DType
from nkern.models import moves
from nkern.models.transformer.batch import Batch
from nkern.models.transformer.config import GATES, SLIDING, Config
from nkern.models.weights import Weights


class Norm:
    def __init__(self, weights: Weights, config: Config, name: str) -> None:
        self._weight, self._eps = weights.put(weights.host(f"{name}.weight") + config.family.norm_offset), config.eps

    def __call__(self, x: nk.Array, **result: Any) -> nk.Array:
        return nk.rms_norm(x, self._weight, self._eps, **result)


class Projection:
    """Projections of one input, side by side. Those of one format take one product together."""

    def __init__(self, weights: Weights, *names: str) -> None:
        self._matrices = weights.matrices([f"{name}_proj.weight" for name in names])
        self._ends = np.cumsum([0, *(matrix.shape[0] for matrix in self._matrices)]).tolist()
        self._bias = None
        if any(weights.has(f"{name}_proj.bias") for name in names):
            self._bias = weights.put(np.concatenate([self._bias_of(weights, f"{name}_proj") for name in names]))

    def __call__(self, x: nk.Array, **epilogue: Any) -> nk.Array:
        if len(self._matrices) == 1:
            return nk.linear(x, self._matrices[0], self._bias, **epilogue)
        y = nk.empty((len(x), self._ends[-1]), dtype=x.dtype, device=x.device)
        for matrix, span in zip(self._matrices, map(slice, self._ends, self._ends[1:])):
            nk.linear(x, matrix, None if self._bias is None else self._bias[span], out=y[:, span])
        return y

    @staticmethod
    def _bias_of(weights: Weights, name: str) -> np.ndarray:
        has_one = weights.has(f"{name}.bias")
        return weights.host(f"{name}.bias") if has_one else np.zeros(weights.shape(f"{name}.weight")[0])


class Attention:
    """Up to its last projection."""

    def __init__(self, weights: Weights, config: Config, layer: int) -> None:
        self._config, self._layer, self._kind = config, layer, config.kinds[layer]
        self._qkv = Projection(weights, "q", "k", "v")
        self._norms = [Norm(weights, config, f"{name}_norm") for name in "qk" if config.family.norms_heads]

    def __call__(self, x: nk.Array, batch: Batch) -> nk.Array:
        config, seqs = self._config, batch.seqs
        qkv = self._qkv(x).reshape(*batch.positions.shape, -1, config.head_size)
        qk, v = qkv[..., : -config.kv_heads, :], qkv[..., -config.kv_heads :, :]
        q, k = qk[..., : config.heads, :], qk[..., config.heads :, :]
        for norm, heads in zip(self._norms, (q, k)):
            norm(heads, out=heads)
        nk.rope(qk, *batch.ropes[self._kind], positions=batch.positions, interleaved=config.interleaved, out=qk)
        k_pages, v_pages = batch.pools[self._layer]
        cache = k_pages, v_pages, batch.page_table, batch.lengths[self._layer]
        nk.append_kv(k, v, *cache, seqs=seqs)
        window = config.window if self._kind == SLIDING else None
        if batch.is_first:
            y = nk.attention(q, k, v, causal=True, scale=config.scale, window=window, seqs=seqs)
        else:
            y = nk.paged_attention(q, *cache, scale=config.scale, window=window, seqs=seqs)
        return y.reshape(len(x), -1)


class Layer:
    def __init__(self, weights: Weights, config: Config, layer: int, dtype: DType) -> None:
        """`dtype` is that of the products' inputs."""
        attention, mlp = weights.under("self_attn"), weights.under("mlp")
        self._dtype, self._hidden, self._gate = dtype, config.hidden, GATES[config.activation]
        self._norms: list[Any] = [name and Norm(weights, config, name) for name in config.norms]
        self._attention, self._output = Attention(attention, config, layer), Projection(attention, "o")
        self._up, self._down = Projection(mlp, "gate", "up"), Projection(mlp, "down")

    def __call__(self, stream: nk.Array, batch: Batch, rows: np.ndarray | None) -> nk.Array:
        """The stream, which is overwritten. Every row joins the cache, but only `rows` go further."""
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        attended = self._attention(before_attention(stream, out_dtype=self._dtype), batch)
        stream = moves.rows_of(stream, rows)
        _add_to(stream, self._output, moves.rows_of(attended, rows), after_attention)
        both = self._up(before_mlp(stream, out_dtype=self._dtype))
        _add_to(stream, self._down, self._gate(both[:, : self._hidden], both[:, self._hidden :]), after_mlp)
        return stream


def _add_to(stream: nk.Array, projection: Projection, x: nk.Array, norm: Norm | None) -> None:
    if norm is None:
        projection(x, residual=stream, out=stream)
    else:
        branch = projection(x, out_dtype=FLOAT32)
        nk.add(stream, norm(branch, out=branch), out=stream)
