"""Gives one piece of host memory two names: a tensor on the CPU, and a tensor on a simulated device.

A DLPack capsule says where a tensor's memory is and which device it is on, and keeps that memory alive.
Changing the device in the capsule gives a plain `torch.Tensor` of another device over the same bytes.
"""

import ctypes

import torch

# DLDeviceType in dlpack.h. torch reads kDLExtDev as its PrivateUse1 backend.
DL_CPU = 1
DL_EXT_DEV = 12


class TensorHeader(ctypes.Structure):
    """The first fields of DLTensor."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def relabelled(tensor, device):
    """Return a tensor on `device` that shares its bytes with `tensor`."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    header = TensorHeader.from_address(capsule_address(capsule, b"dltensor"))
    header.device_type = DL_CPU if device.type == "cpu" else DL_EXT_DEV
    header.device_id = device.index or 0
    return torch.utils.dlpack.from_dlpack(capsule)


def on_host(tensor):
    return tensor if tensor.is_cpu else relabelled(tensor, torch.device("cpu"))
