"""A pytest plugin that makes CPU-only torch keep a CUDA device's rules: `pytest -p tests.standin.gpu`.

A tensor is on the device if its storage carries a tag, so views inherit it and the data is real. Mixed devices and
`.numpy()` are refused; host syncs, live bytes and float atomics are counted; graphs are recorded and replayed.
The kernels are their CPU twins, behind the Triton launchers' contract and with the GPU's number formats.
It patches globals, and so needs a process of its own. It cannot see races between streams.
"""

import sys
import threading
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fasthp.kernels.operands import FIXED_POINT_UNIT
from fasthp.ops import backend

GPU = torch.device("cuda", 0)
SCALAR_READS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "__format__", "equal"}
SIZED_BY_VALUES = {"nonzero", "unique", "unique_consecutive", "bincount", "masked_select"}
ATOMICS = {"index_add", "index_add_", "scatter_add", "scatter_add_"}

unpatched = torch._C.DisableTorchFunction
_thread = threading.local()


@dataclass
class Card:
    """What has happened on the device."""

    capacity: float = 80e9
    live: int = 0  # bytes
    peak: int = 0
    syncs: Counter = field(default_factory=Counter)  # by the line of fasthp that caused them
    unordered: Counter = field(default_factory=Counter)  # sums by float atomics, likewise
    replays: int = 0
    pools: list = field(default_factory=list)  # a weak reference to each graph whose memory pool torch still holds

    def clear_counts(self):
        self.syncs.clear()
        self.unordered.clear()
        self.peak, self.replays = self.live, 0

    def allocate(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def empty_cache(self):
        self.pools = [graph for graph in self.pools if graph() is not None and graph().tape is not None]


card = Card()


def storage_of(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def on_device(value):
    return isinstance(value, Tensor) and getattr(storage_of(value), "on_device", False)


def tensors_in(tree):
    """Called for every operation, and several times quicker than torch's own trees."""
    if isinstance(tree, Tensor):
        return [tree]
    branches = tree if isinstance(tree, (tuple, list)) else tree.values() if isinstance(tree, dict) else ()
    return [tensor for branch in branches for tensor in tensors_in(branch)]


def tagged(tree):
    for storage in (storage_of(tensor) for tensor in tensors_in(tree) if not on_device(tensor)):
        storage.on_device = True
        card.allocate(storage.nbytes())
        weakref.finalize(storage, card.allocate, -storage.nbytes())
    if card.live > card.capacity:
        raise torch.OutOfMemoryError("CUDA out of memory on the stand-in")
    return tree


def caller():
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("fasthp."):
        frame = frame.f_back
    return frame and f"{frame.f_globals['__name__']}:{frame.f_lineno}"


def tape():
    return getattr(_thread, "tape", None)


def sync():
    if tape() is not None:
        raise RuntimeError("stand-in: the host waits for the device while a graph is being captured")
    card.syncs[caller()] += 1


def recorded(function, args, kwargs, result):
    if tape() is not None:
        tape().append((function, args, kwargs, result))
    return result


def moved(tensor, to_device, dtype):
    dtype = dtype or tensor.dtype
    if on_device(tensor) == to_device:
        return recorded(Tensor.to, (tensor, dtype), {}, tagged(tensor.to(dtype))) if to_device else tensor.to(dtype)
    sync()
    copy = tensor.to(dtype, copy=True)
    return tagged(copy) if to_device else copy


def check_indexing(name, tensor, key, value=None):
    keys = key if isinstance(key, tuple) else [key]
    if not on_device(tensor) and (name == "__getitem__" or any(map(on_device, keys))):
        raise RuntimeError("stand-in: device indices into a host tensor")
    for part in keys:
        from_host = isinstance(part, list) or (getattr(part, "ndim", 0) and not on_device(part))
        if from_host or (on_device(part) and (part.dtype == torch.bool or not part.ndim)):
            sync()
    if isinstance(value, Tensor) and value.ndim and on_device(value) != on_device(tensor):
        if any(hasattr(part, "ndim") for part in keys):
            raise RuntimeError("stand-in: index_put with values on another device")
        sync()


def check_one_device(name, args, kwargs, on_host):
    """Only a scalar that is read may lie on the host."""
    in_place = name.endswith("_") and not name.startswith("__")
    written = kwargs.get("out", args[0] if in_place and args else None)
    if any(tensor.ndim or tensor is written or name in ("cat", "stack") for tensor in on_host):
        raise RuntimeError(f"stand-in: {name} expected all tensors to be on the same device")


class CudaRules(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False} if on_device(args[0]) else {}
            attribute = getattr(function.__self__, "__name__", "")
            return answers[attribute] if attribute in answers else function(*args)
        if isinstance(function, torch._ops.OpOverload) and function.namespace == "fasthp":
            return in_python(function, args, kwargs)
        if name in ("to", "cpu", "cuda"):
            tensor = self.__torch_function__(Tensor.clone, types, args[:1]) if kwargs.pop("copy", False) else args[0]
            device, dtype = torch._C._nn._parse_to(*args[1:], **kwargs)[:2] if name == "to" else (name, None)
            device = GPU if name == "to" and any(map(on_device, args[1:])) else device  # `to(other)`
            return moved(tensor, on_device(tensor) if device is None else torch.device(device).type == "cuda", dtype)
        if name in ("numpy", "__array__") and on_device(args[0]):
            if not kwargs.get("force"):
                raise TypeError("stand-in: can't convert cuda:0 device type tensor to numpy")
            return moved(args[0], False, None).numpy(force=True)

        given, asked = tensors_in((args, kwargs)), kwargs.get("device")
        kwargs.pop("pin_memory", None)
        uses_device = any(map(on_device, given)) if asked is None else torch.device(asked).type == "cuda"
        if asked is not None:
            kwargs["device"] = "cpu"
            if name == "as_tensor" and isinstance(args[0], Tensor):
                return moved(args[0], uses_device, kwargs.get("dtype"))
        if kwargs.get("generator") is not None and getattr(kwargs["generator"], "on_device", False) != uses_device:
            raise RuntimeError("stand-in: the generator is on another device")
        if not uses_device:
            return function(*args, **kwargs)
        return self._on_device(function, name, args, kwargs, [t for t in given if not on_device(t)], asked)

    def _on_device(self, function, name, args, kwargs, on_host, asked):
        if name in ("broadcast_tensors", "_has_compatible_shallow_copy_type", "__set__"):  # the last moves a module
            return function(*args, **kwargs)
        if name == "copy_" and on_host:
            sync()
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor", "new_tensor"):
            sync()
            return tagged(function(*args, **kwargs).clone())
        if name in ("__getitem__", "__setitem__"):
            check_indexing(name, *args)
        elif asked is None and not name.endswith("_like") and name != "grad":
            check_one_device(name, args, kwargs, on_host)
        if name in SCALAR_READS | SIZED_BY_VALUES:
            sync()
        if name in ATOMICS or (name == "index_select" and args[0].requires_grad and torch.is_grad_enabled()):
            card.unordered[caller()] += 1
        result = function(*args, **kwargs)
        if name == "grad":  # a backward pass cannot be replayed: only the benchmarks capture one
            return tagged(result)
        return recorded(function, args, kwargs, tagged(result)) if name.endswith("_") or tensors_in(result) else result


def in_python(operator, args, kwargs):
    """Torch lifts the rules while it calls one of fasthp's operators, which are Python and must keep them."""
    with CudaRules():
        return torch.overrides.redispatch_function(operator, (), args, kwargs)


class Inheritance(TorchDispatchMode):
    """Autograd's own operations do not pass through Python. Their results lie where their operands do."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # which saves importing it

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "fasthp":
            return operator(*args, **kwargs or {})
        with unpatched():
            result = operator(*args, **kwargs or {})
            return tagged(result) if any(map(on_device, tensors_in(args))) else result


class Graph:
    """Replays the recorded calls on the recorded tensors, so that Python's values are frozen as on a GPU."""

    def capture_begin(self, **_):
        _thread.tape = self.tape = []
        self._has_run = True  # the capture itself does the work, and stands for the first replay
        card.pools.append(weakref.ref(self))

    def capture_end(self):
        _thread.tape = None

    def replay(self):
        card.replays += 1
        with unpatched():
            for function, args, kwargs, result in () if self._has_run else self.tape:
                for old, new in zip(tensors_in(result), tensors_in(function(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)
        self._has_run = False

    def reset(self):
        self.tape = None


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_device = torch.device(device).type == "cuda"
        return generator


def as_kernel(twin):
    def launch(*args, **kwargs):
        with unpatched():
            for tensor in tensors_in((args, kwargs)):
                if not (on_device(tensor) and tensor.is_contiguous()):
                    raise ValueError(f"stand-in: {twin.__name__} was given a host or strided tensor {tensor.shape}")
            return recorded(twin, args, kwargs, tagged(twin(*args, **kwargs)))

    return launch


def twin_backend():
    cpu = backend.cpu_backend()

    def lookup(table, stencils, samples, features, *rest, **options):
        wide = None if features is None else torch.zeros(features.shape)
        cpu.lookup(table, stencils, samples, wide, *rest, **options)
        if features is not None:
            features.copy_(wide)

    def add(table, added):
        table += added if table.is_floating_point() else (added.double() / FIXED_POINT_UNIT).round().long()

    def scatter(table, stencils, samples, features, *rest, **options):
        added = torch.zeros(table.shape)
        cpu.scatter(added, stencils, samples, None if features is None else features.float(), *rest, **options)
        add(table, added)

    def adam(state, settings, clock):
        fixed_point = not state.gradients.is_floating_point()
        gradients = state.gradients.float() * FIXED_POINT_UNIT if fixed_point else state.gradients
        cpu.adam(state._replace(gradients=gradients), settings, clock)
        state.gradients.zero_()

    def hold_activations(network, features, layers):
        """The wide kernels pass float16 activations through memory."""
        if not network.narrow:
            size = 2 * layers * network.width * features.shape[1]
            card.allocate(size)
            card.allocate(-size)

    def forward(network, weights, features, *rest):
        hold_activations(network, features, 2)
        return cpu.forward(network, weights, features.float(), *rest).contiguous()

    def step(network, weights, features, *rest):
        hold_activations(network, features, network.depth)
        gradients = cpu.step(network, weights, features.float(), *rest)
        return gradients._replace(features=gradients.features.half())

    def gather_corners(*arguments):
        corners = cpu.gather_corners(*arguments)
        return corners._replace(inputs=corners.inputs.half())

    def scatter_corners(state, corners, outputs, gradients, gains):
        added, corners = torch.zeros(state.gradients.shape), corners._replace(inputs=corners.inputs.float())
        gradients = gradients._replace(features=gradients.features.float())
        cpu.scatter_corners(state._replace(gradients=added), corners, outputs, gradients, gains)
        add(state.gradients, added)

    network = SimpleNamespace(forward=as_kernel(forward), step=as_kernel(step))
    twins = {"lookup": lookup, "scatter": scatter, "adam": adam, "corners": cpu.corners, "laplacian": cpu.laplacian}
    twins |= {"spline": cpu.spline, "gather_corners": gather_corners, "scatter_corners": scatter_corners}
    kernels = {name: as_kernel(twin) for name, twin in twins.items()}
    return replace(backend.triton_backend(), narrow=network, wide=network, **kernels)


def install():
    twins = twin_backend()
    backend.triton_backend = lambda: twins
    event = SimpleNamespace(query=lambda: True)
    stream = SimpleNamespace(wait_stream=lambda _: None, record_event=lambda: event)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (9, 0)}
    answers |= {"get_device_name": "stand-in", "is_bf16_supported": True}
    answers |= {"get_device_properties": SimpleNamespace(major=9, minor=0, multi_processor_count=132)}
    answers |= {"Stream": stream, "current_stream": stream, "device": nullcontext(), "stream": nullcontext()}
    for name, answer in (answers | dict.fromkeys(("set_stream", "set_device", "synchronize", "_lazy_init"))).items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.memory_reserved = torch.cuda.memory_allocated = lambda *_: card.live
    torch.cuda.max_memory_reserved = lambda *_: card.peak
    torch.cuda.mem_get_info = lambda *_: (card.capacity - card.live, card.capacity)
    torch.cuda.is_current_stream_capturing = lambda: tape() is not None
    torch.cuda.empty_cache, torch.cuda.CUDAGraph, torch.Generator = card.empty_cache, Graph, Generator
    join, reduce, run = dist.init_process_group, dist.all_reduce, threading.Thread.run
    backward = torch.autograd._engine_run_backward

    def all_reduce(tensor, *args):  # NCCL's rules, on gloo
        with unpatched():
            if not (on_device(tensor) and tensor.is_contiguous()) or tensor.dtype == torch.int16:
                raise RuntimeError("stand-in: NCCL cannot take this tensor")
            return reduce(tensor, *args)

    def backward_under_the_rules(outputs, *args, **kwargs):
        with unpatched():
            tagged([given for output, given in zip(outputs, args[0], strict=True) if on_device(output)])
        with CudaRules(), Inheritance():
            return backward(outputs, *args, **kwargs)

    def run_under_the_rules(thread):
        with CudaRules():
            run(thread)

    dist.init_process_group, dist.all_reduce = lambda _, **options: join("gloo", **options), all_reduce
    threading.Thread.run, torch.autograd._engine_run_backward = run_under_the_rules, backward_under_the_rules
    CudaRules().__enter__()


def pytest_sessionstart():
    install()
