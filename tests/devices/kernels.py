"""The simulated devices' kernels: the CPU's own, run on the same bytes once CUDA's rules are checked."""

import contextlib
import functools

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from tests.devices import activity, cuda_rules, nccl_rules, streams
from tests.devices.memory import on_host, relabelled

aten = torch.ops.aten
CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These have one kernel for all backends, which would call ops that only a backend in C++ has.
WHOLE_OPS = {"aten::convolution", "aten::convolution_backward", "aten::native_layer_norm"}
# These change or compare sizes, strides and storages, and read no values. The CPU's kernels work as they are.
METADATA_OPS = {aten.set_, aten.is_set_to}
AUTOCAST_PRODUCTS = (
    *(aten.linear, aten.matmul, aten.mm, aten.addmm, aten.bmm, aten.einsum),
    *(aten.conv1d, aten.conv2d, aten.scaled_dot_product_attention),
)


def register(library, backend):
    """Give the device a kernel for each op in the library's namespace that has one for the CPU."""
    special = {
        "aten::_copy_from": copy_from,
        "aten::histc": functools.partial(histogram, backend),
        "aten::resize_": resize,
        "aten::record_stream": lambda tensor, stream: None,
    }
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, qualified = name.partition("::")
        has_cpu_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if namespace != library.ns or not (has_cpu_kernel or name in WHOLE_OPS or name in special):
            continue
        packet, _, overload = qualified.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        if name in special:
            kernel = special[name]
        elif op.is_view or op.overloadpacket in METADATA_OPS:
            kernel = functools.partial(op.redispatch, CPU_KERNEL)
        else:
            kernel = functools.partial(run, backend, op)
        library.impl(name, kernel, "PrivateUse1")
    if library.ns == "aten":  # so `module.to` changes parameters in place, and tied ones stay tied
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl("_has_compatible_shallow_copy_type", is_dense_pair, key)


def is_dense_pair(*tensors):
    return all(tensor.layout is torch.strided and not tensor.is_meta for tensor in tensors)


def overload_for(op, args):
    """A number that C++ wrapped in a tensor arrives as a number, which another overload may have to take."""
    for parameter, value in zip(op._schema.arguments, args):
        if isinstance(parameter.type, torch.TensorType) and isinstance(value, int | float):
            return op.overloadpacket
    return op


def run(backend, op, *args, **kwargs):
    """Run one op."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    if kwargs.get("device") is not None:
        device = backend.resolve(kwargs["device"])
        kwargs["device"] = CPU
    else:
        device = cuda_rules.device_of_call(op, args, tensors)
    if op.namespace == "c10d":
        nccl_rules.note_operation(op, args)
    for index in cuda_rules.uploaded_indices(op, args):
        activity.note_copy(CPU, device, index.nbytes, non_blocking=False)
    for _ in range(cuda_rules.host_reads(op, args, kwargs)):
        activity.note_wait(op.overloadpacket.__name__, device)

    # A tensor of no elements may be an `out=` that the kernel resizes, which shared bytes do not allow.
    twins = {
        id(x): on_host(x) if x.numel() else torch.empty(x.shape, dtype=x.dtype, device=CPU) for x in tensors
    }
    host_args, host_kwargs = tree_map_only(torch.Tensor, lambda x: twins[id(x)], (args, kwargs))
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with torch._C._DisableAutocast(), backend.drawing_on(device) if is_random else contextlib.nullcontext():
        results = overload_for(op, args)(*host_args, **host_kwargs)
    if count_flops := flop_registry.get(op.overloadpacket):
        activity.note_work(device, count_flops(*host_args, **host_kwargs, out_val=results))

    arguments = {id(twins[id(x)]): x for x in tensors}

    def on_device(result):
        argument = arguments.get(id(result))
        if argument is None:
            return activity.note_allocation(relabelled(result, device))
        if argument.shape != result.shape:
            argument.set_(relabelled(result, device))
        return argument

    return tree_map_only(torch.Tensor, on_device, results)


def register_autocast():
    """Under `torch.autocast("sim")` products run in the half type, and other ops as they would without it."""
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products = torch.library.Library("aten", "IMPL")
    for op in AUTOCAST_PRODUCTS:
        products.impl(op.default, functools.partial(in_half_precision, op.default), "AutocastPrivateUse1")
    return [others, products]


def in_half_precision(op, *args, **kwargs):
    half = torch.get_autocast_dtype("sim")
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.to(half) if x.dtype == torch.float32 else x, (args, kwargs)
    )
    with torch._C._DisableAutocast():
        return op(*args, **kwargs)


def copy_from(source, target, non_blocking=False):
    """Every `to`, `cpu` and `copy_` that involves the device ends here."""
    if streams.queue_copy(source, target, non_blocking):
        return target
    activity.note_copy(source.device, target.device, target.nbytes, non_blocking)
    on_host(target).copy_(on_host(source))
    return target


def histogram(backend, values, *args):
    """CUDA's kernel also counts integers."""
    return run(backend, aten.histc.default, values.double(), *args).to(values.dtype)


def resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        values = on_host(tensor).clone().resize_(size, memory_format=memory_format)
        tensor.set_(relabelled(values, tensor.device))
    return tensor
