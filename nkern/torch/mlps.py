"""The gated MLPs of transformers."""

from typing import Any

import torch
from torch import Tensor

from nkern.arrays import torch_compat
from nkern.errors import kind_of
from nkern.ops.gate import MLP_GATES
from nkern.torch.functions import GateAndProject, ProjectTwice
from nkern.torch.products import are_ours, projected
from nkern.torch.support import Fused, is_eager, is_plain_linear, takes

_ACTIVATIONS = {
    ("torch.nn.modules.activation", "SiLU"): "silu",
    ("torch.nn.modules.activation", "ReLU"): "relu",
    ("transformers.activations", "SiLUActivation"): "silu",
    ("transformers.activations", "GELUActivation"): "gelu",
    ("transformers.activations", "GELUTanh"): "gelu_tanh",
    ("transformers.activations", "NewGELUActivation"): "gelu_tanh",
    ("transformers.activations", "PytorchGELUTanh"): "gelu_tanh",
}


class MLP(Fused):
    _kind = "gated_mlp"
    _activation = "act_fn"

    def forward(self: Any, x: Tensor) -> Tensor:
        return _gated(self.act_fn, *_factors(self.gate_proj, self.up_proj, x), self.down_proj)

    @classmethod
    def _obstacle(cls, module: Any) -> str | None:
        if _name_of(activation := getattr(module, cls._activation)):
            return None
        return f"has {kind_of(activation)} for its activation, which has a hook or is not SiLU, GELU or ReLU"


class JoinedMLP(MLP):
    """One projection gives both factors."""

    _activation = "activation_fn"

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return _gated(self.activation_fn, projected(self.gate_up_proj, hidden_states), None, self.down_proj)


def _factors(gate: Any, up: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    if is_eager(x) and x.requires_grad and not are_ours(x) and is_plain_linear(gate) and is_plain_linear(up):
        first, second = _trained(gate, x), _trained(up, x)
        if first and second and first[1] is second[1] is None:
            return ProjectTwice.apply(x, first[0], second[0])
    return projected(gate, x), projected(up, x)


def _gated(activation: Any, a: Tensor, b: Tensor | None, down: Any) -> Tensor:
    name = _name_of(activation)
    if not (name and takes(a, b) and (b is None or a.dtype == b.dtype)):
        a, b = a.chunk(2, -1) if b is None else (a, b)
        return down(activation(a) * b)
    # A checkpoint keeps nothing anyway, and can stop short of a plain last product when it runs the block again.
    is_kept = is_eager(a) and not torch_compat.has_saving_hooks()
    if is_kept and is_plain_linear(down) and (parameters := _trained(down, a)):
        return GateAndProject.apply(a, b, *parameters, name)
    return projected(down, MLP_GATES[name][0].run((a, b), (), None))


def _trained(linear: torch.nn.Linear, x: Tensor) -> tuple[Tensor, Tensor | None] | None:
    """Its weight and bias as a product with `x` would take them, if that would keep `x` for the weight's gradient."""
    weight, bias, device = linear.weight, linear.bias, x.device.type
    if not (weight.requires_grad and torch.is_grad_enabled() and takes(x, weight, bias)):
        return None
    if not torch.is_autocast_enabled(device):
        return weight, bias
    if x.dtype != torch.get_autocast_dtype(device):
        return None
    return weight.to(x.dtype), bias if bias is None else bias.to(x.dtype)


def _name_of(activation: Any) -> str | None:
    """Our name for it, unless it is unknown or has a hook, which needs it called."""
    name = _ACTIVATIONS.get((type(activation).__module__, type(activation).__name__))
    return None if name is None or torch_compat.has_hooks(activation) else name
