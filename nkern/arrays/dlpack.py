"""DLPack capsules, read and made."""

import ctypes
from typing import Any

from nkern.arrays.layout import Layout
from nkern.core import dtypes, registry, strides
from nkern.core.device import Device
from nkern.errors import DeviceError

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY = 1
_TYPE_CODES = {
    dtypes.INT32: 0,
    dtypes.INT64: 0,
    dtypes.UINT8: 1,
    dtypes.FLOAT16: 2,
    dtypes.FLOAT32: 2,
    dtypes.FLOAT64: 2,
    dtypes.BFLOAT16: 4,
    dtypes.BOOL: 6,
}
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_code(device: Device) -> tuple[int, int]:
    if device.name != "cpu" and not device.has_streams:
        raise BufferError(f"DLPack cannot share memory on {device}; fetch it with nkern.to_numpy")
    return (_CUDA if device.has_streams else _CPU), device.index


def export(layout: Layout, address: int, owner: object, writable: bool, max_version: Any) -> Any:
    """A capsule for the memory at `address`, which keeps `owner` alive.

    NumPy makes it, because a capsule's destructor must be C code; we then correct its device and type.
    """
    device_type, device_id = device_code(layout.device)
    capsule = strides.fake_ndarray(layout, address, owner, writable=writable).__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id, tensor.code = device_type, device_id, _TYPE_CODES[layout.dtype]
    return capsule


def borrow(array: Any, subject: str) -> tuple[Layout, int, object, bool]:
    """The layout, address, owner and writability of `array`, ready for use on the default stream."""
    device_type, index = array.__dlpack_device__()
    device = _device(device_type, index, subject)
    ordering = {"stream": 1} if device.has_streams else {}
    try:
        capsule = array.__dlpack__(max_version=(1, 0), **ordering)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = array.__dlpack__(**ordering)
    return described(capsule, subject)


def described(capsule: Any, subject: str) -> tuple[Layout, int, object, bool]:
    tensor, flags = _open(capsule)
    device = _device(tensor.device_type, tensor.device_id, subject)
    name = f"{_KINDS.get(tensor.code, f'of DLPack type {tensor.code}, ')}{tensor.bits}"
    dtype = dtypes.element_type(name.replace("bool8", "bool") + f"x{tensor.lanes}" * (tensor.lanes > 1), subject)
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    steps = tuple(tensor.strides[axis] * dtype.itemsize for axis in range(tensor.ndim)) if tensor.strides else None
    layout = Layout(device, dtype, shape, steps or strides.packed(shape, dtype.itemsize))
    # The capsule is left unconsumed, so that it frees the tensor when we let go of it.
    return layout, tensor.data + tensor.byte_offset, capsule, not flags & _READ_ONLY


def _device(device_type: int, index: int, subject: str) -> Device:
    if device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
        raise DeviceError(f"{subject} is on DLPack device type {int(device_type)}, expected the CPU or CUDA")
    return registry.opened("cuda", index) if device_type in (_CUDA, _CUDA_MANAGED) else registry.opened("cpu")


def _open(capsule: Any) -> tuple[_Tensor, int]:
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), 0
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned.flags
