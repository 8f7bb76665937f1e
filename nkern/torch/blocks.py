"""The decoder layers of transformers, with their residual adds done by their norms' kernels.

The last add is left: what follows it is another module, which may be checkpointed, hooked or on another device. Its
gradient is still added by the next block's first norm, which is two of the three passes that there are to save.
"""

from typing import Any

from torch import Tensor

from nkern.torch.norms import add_and_norm, norm_and_skip
from nkern.torch.support import Fused


class Block(Fused):
    _kind = "residual"
    _keeps_name = True
    _before_mlp = "post_attention_layernorm"
    _after_attention: str | None = None
    _after_mlp: str | None = None

    def forward(self: Any, hidden_states: Tensor, *others: Any, **options: Any) -> Tensor:
        if others:  # Their order differs by family.
            return super().forward(hidden_states, *others, **options)  # type: ignore[misc]
        options.setdefault("attention_mask", None)
        x, residual = norm_and_skip(self.input_layernorm, hidden_states)
        x = self._finished(self.self_attn(hidden_states=x, **options)[0], self._after_attention)
        x, residual = add_and_norm(getattr(self, self._before_mlp), x, residual)
        return residual + self._finished(self.mlp(x), self._after_mlp)

    def _finished(self, branch: Tensor, layer: str | None) -> Tensor:
        return getattr(self, layer)(branch) if layer else branch


class GemmaBlock(Block):
    _before_mlp = "pre_feedforward_layernorm"
    _after_attention, _after_mlp = "post_attention_layernorm", "post_feedforward_layernorm"


class GlmBlock(Block):
    _after_attention, _after_mlp = "post_self_attn_layernorm", "post_mlp_layernorm"


class PhiBlock(Block):
    _after_attention, _after_mlp = "resid_attn_dropout", "resid_mlp_dropout"


class GraniteBlock(Block):
    residual_multiplier: float

    def _finished(self, branch: Tensor, layer: str | None) -> Tensor:
        return branch * self.residual_multiplier
