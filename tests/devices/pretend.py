"""A pretend GPU, so that code for devices is tested on machines without one.

Every tensor stays in host memory and holds real values. A flag on its storage says that it is "on the device", and a
`TorchFunctionMode` holds each torch call to the rules that CUDA would:

- Tensors of the host and of the device do not mix, apart from scalars and indices.
- NumPy and forked workers cannot touch the device.
- An index outside an embedding is fatal, and does not say which it was.
- The device draws from a random generator of its own.
- Reading a value makes the host wait. Each such sync is recorded, with the line that caused it.

It runs no CUDA kernel, so it says nothing of speed, memory, streams or cuDNN.
"""

import sys
import traceback
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import fastai.callback.fp16
import fastai.torch_core
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from fastai_varlen.packed.tensor import TimeSize, Uneven

DEVICE = torch.device("cuda", 0)

# Calls whose result, or its shape, depends on values that the host must wait for
READS = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__contains__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "equal", "allclose"),
}
# Calls that take some of their tensors on the host, or take only a shape or a dtype from them
TAKE_HOST_TENSORS = {
    *("copy_", "__set__", "backward", "_has_compatible_shallow_copy_type", "ctc_loss", "lstm", "gru", "rnn_tanh"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "expand_as", "view_as", "reshape_as", "tensor_split"),
}
DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "multinomial", "dropout"),
    *("normal", "bernoulli", "normal_", "uniform_", "bernoulli_"),
}


class DeviceAssert(RuntimeError):
    """On a real GPU this ends the process's use of it."""


def _storage(tensor):
    tensor = tensor._sample() if isinstance(tensor, Uneven) else tensor
    with torch._C.DisableTorchFunction():
        return (tensor._values if tensor.is_nested else tensor).untyped_storage()


def on_device(tensor):
    return getattr(_storage(tensor), "on_device", False)


def _placed(tensor, device):
    _storage(tensor).on_device = device
    return tensor


def tensors_in(thing):
    """The tensors in nested tuples, lists, dicts and slices."""
    if isinstance(thing, Tensor):
        return [thing]
    if isinstance(thing, slice):
        thing = thing.start, thing.stop
    parts = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, tuple | list) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def _is_device(where):
    return isinstance(where, int) or torch.device(where).type == DEVICE.type


def _calling_line():
    """The innermost line outside torch, this file and the wrapper of fastai's tensor types."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if "torch" not in path.parts and str(path) != __file__ and frame.f_code.co_name != "__torch_function__":
            return f"{'/'.join(path.parts[-3:])}:{line}"


class Backend:
    """The little of `torch.cuda` that deals with the device's random generator."""

    def __init__(self):
        self.manual_seed(1)

    def is_available(self):
        return True

    def device_count(self):
        return 1

    def manual_seed(self, seed):
        self.state = torch.Generator().manual_seed(seed).get_state()

    def get_rng_state(self, device=None):
        return self.state

    def set_rng_state(self, state, device=None):
        self.state = state

    @contextmanager
    def drawing(self):
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.state)
        try:
            yield
        finally:
            self.state = torch.get_rng_state()
            torch.set_rng_state(hosts)


class PretendGPU(TorchFunctionMode):
    """A call named `x` is handled by the method `on_x` if there is one, and otherwise by `compute`."""

    def __init__(self):
        super().__init__()
        self.backend, self.syncs = Backend(), []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if any(issubclass(kind, Uneven | TimeSize) for kind in types):
            return NotImplemented  # the packed tensor's turn, whose own calls come back here
        name = getattr(func, "__name__", "").strip("_")
        return getattr(self, f"on_{name}", self.compute)(func, *args, **(kwargs or {}))

    def sync(self):
        self.syncs.append(_calling_line())

    def touch(self):
        if get_worker_info() is not None:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")

    def move(self, tensor, to_device):
        if on_device(tensor) == to_device:
            return tensor
        self.touch()
        if not to_device:
            self.sync()
        return _placed(tensor.clone(), to_device)

    def run(self, func, args, kwargs, device):
        """Call `func`, and put its results on the device or leave them on the host."""
        if not device:
            return func(*args, **kwargs)
        self.touch()
        with self.backend.drawing() if func.__name__ in DRAWS else ExitStack():
            result = func(*args, **kwargs)
        for tensor in tensors_in(result):
            _placed(tensor, True)
        return result

    def compute(self, func, /, *args, **kwargs):
        if kwargs.get("device") is not None:
            return self.run(func, args, kwargs | {"device": "cpu"}, _is_device(kwargs["device"]))
        given, name = tensors_in([args, kwargs]), getattr(func, "__name__", "")
        if not any(map(on_device, given)):
            return func(*args, **kwargs)
        if name not in TAKE_HOST_TENSORS and any(tensor.ndim and not on_device(tensor) for tensor in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, but `{name}` found {DEVICE} and cpu.")
        if name in READS or (name == "where" and len(args) == 1):
            self.sync()
        return self.run(func, args, kwargs, True)

    # Where a tensor is

    def on_get(self, func, tensor):
        name = getattr(func.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and on_device(tensor):
            return {"device": DEVICE, "is_cuda": True, "is_cpu": False}[name]
        value = func(tensor)
        return _placed(value, True) if name == "grad" and value is not None and on_device(tensor) else value

    # Moves

    def on_cpu(self, func, tensor):
        return self.move(tensor, False)

    def on_cuda(self, func, tensor, *args, **kwargs):
        return self.move(tensor, True)

    def on_parse_to(self, func, *args, **kwargs):
        return func(*args, **kwargs)

    def on_to(self, func, tensor, *args, copy=False, **kwargs):
        if args and isinstance(like := args[0], Tensor):
            where, dtype = DEVICE if on_device(like) else "cpu", like.dtype
        else:
            where, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        tensor = _placed(tensor.to(dtype or tensor.dtype, copy=copy), on_device(tensor))
        return tensor if where is None else self.move(tensor, _is_device(where))

    def on_type_as(self, func, tensor, like):
        return self.on_to(func, tensor, like)

    def on_as_tensor(self, func, data, *args, device=None, **kwargs):
        was = isinstance(data, Tensor) and on_device(data)
        if not isinstance(data, Tensor) and any(map(on_device, tensors_in(data))):
            self.sync()
        made = func(data, *args, **kwargs)
        made = _placed(made, True) if was else made
        return made if device is None else self.move(made, _is_device(device))

    on_tensor = on_as_tensor

    def on_new_tensor(self, func, like, data, device=None, **kwargs):
        return _placed(func(like, data, **kwargs), on_device(like) if device is None else _is_device(device))

    def on_copy(self, func, target, source, *args, **kwargs):
        if isinstance(source, Tensor) and on_device(source) and not on_device(target):
            self.sync()
        return func(target, source, *args, **kwargs)

    def on_pin_memory(self, func, tensor, *args, **kwargs):
        if on_device(tensor):
            raise RuntimeError("Only dense CPU tensors can be pinned.")
        return tensor.clone()

    def on_numpy(self, func, tensor, *args, **kwargs):
        if on_device(tensor):
            raise TypeError(f"can't convert {DEVICE} device type tensor to numpy. Use Tensor.cpu() first.")
        return func(tensor, *args, **kwargs)

    on_array = on_numpy

    # Calls with rules of their own

    def on_getitem(self, func, tensor, index, *value):
        indices = list(filter(on_device, tensors_in(index)))
        if not on_device(tensor) and any(one.ndim for one in indices):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        if any(one.dtype == torch.bool or not one.ndim for one in indices):
            self.sync()
        if not on_device(tensor) and any(map(on_device, tensors_in(value))):
            self.sync()
        return self.run(func, (tensor, index, *value), {}, on_device(tensor))

    on_setitem = on_getitem

    def on_repeat_interleave(self, func, /, *args, **kwargs):
        repeats = kwargs.get("repeats", args[min(len(args) - 1, 1)])
        if isinstance(repeats, Tensor) and on_device(repeats) and kwargs.get("output_size") is None:
            self.sync()
        return self.compute(func, *args, **kwargs)

    def on_embedding(self, func, /, *args, **kwargs):
        try:
            return self.compute(func, *args, **kwargs)
        except IndexError:
            if not on_device(args[0]):
                raise
            raise DeviceAssert("CUDA error: device-side assert triggered") from None

    on_cross_entropy = on_nll_loss = on_embedding

    def on_ctc_loss(self, func, /, *args, **kwargs):
        if any(map(on_device, tensors_in(args[2:4]))):  # the kernel takes both lengths from the host
            self.sync()
        return self.compute(func, *args, **kwargs)

    def on_pack_padded_sequence(self, func, data, sizes, *args):
        if on_device(sizes):
            raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got a {DEVICE} tensor")
        values, sizes = func(data, sizes, *args)
        return _placed(values, on_device(data)), sizes

    on_pad_packed_sequence = on_pack_padded_sequence


@contextmanager
def pretend_gpu():
    """Make the pretend device fastai's default. Mixed precision on it is the CPU's."""
    gpu, real_default = PretendGPU(), fastai.torch_core.default_device
    importers = [module for name, module in sys.modules.items() if name.startswith("fastai")]
    changes = [
        *(
            (one, "default_device", lambda use=-1: DEVICE)
            for one in importers
            if vars(one).get("default_device") is real_default
        ),
        (torch, "get_device_module", lambda device=None: gpu.backend),
        (torch.nn.RNNBase, "flatten_parameters", lambda self: None),
        (fastai.callback.fp16, "autocast", lambda device, dtype: torch.autocast("cpu", dtype=dtype)),
        (fastai.callback.fp16, "GradScaler", lambda device, **kwargs: torch.amp.GradScaler("cpu", enabled=False)),
    ]
    with ExitStack() as stack, gpu:
        for change in changes:
            stack.enter_context(patch.object(*change))
        yield gpu
