"""The exceptions that nkern raises."""


class NkernError(Exception):
    """The base of nkern's own exceptions."""


class ShapeError(NkernError, ValueError):
    """An argument's shape does not suit the op."""


class DTypeError(NkernError, TypeError):
    """An argument's dtype does not suit the op or the device."""


class DeviceError(NkernError, RuntimeError):
    """Arrays are on different devices, or a device is missing or has failed."""


def kind_of(value: object) -> str:
    """The type of `value` as a message gives it: "a list", "an int"."""
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' or name == 'ndarray' else 'a'} {name}"


def gradient_lost(subject: str) -> RuntimeError:
    return RuntimeError(
        f"{subject} requires grad, and this call would lose its gradient; "
        "use torch.no_grad(), .detach(), or a differentiable op without out"
    )
