"""A double of `torch.cuda` on a CPU. Triton's kernels run in its interpreter.

Memory is the host's, but each allocation is known to be on a device, pinned or neither. Streams finish as late as
they may: nothing has ended until an event or a stream is waited for. It objects to

- reading a copy from the device, or an event's time, before then;
- a copy that is meant not to block, to or from memory that is not pinned;
- an operation on tensors of two devices;
- waiting, or reading the device, during a capture;
- an all-reduce on symmetric memory that torch's own checks refuse.

A graph replays the recorded operations on the very tensors that it captured, as a real one does.
"""

import ctypes
import itertools
import math
import os
import sys
import threading
import time
import types
import weakref
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
_places = weakref.WeakKeyDictionary()  # by storage: a device, or "pinned"
_arriving = weakref.WeakKeyDictionary()  # by storage: the event after which a copy to it has ended
_symmetric = weakref.WeakKeyDictionary()  # by storage: the peers, by the name of each group that has met on it
_READS = {"tolist", "item", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
_NO_VALUES = {"__get__", "__len__", "size", "dim", "stride", "data_ptr", "untyped_storage", "view"}


class _Thread(threading.local):
    device, stream, recording = 0, None, None


_thread = _Thread()


class Objection(AssertionError):
    pass


def _device(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", _thread.device) if device == torch.device("cuda") else device


def _place(tensor):
    return _places.get(tensor.untyped_storage(), CPU)


def _device_of(tensor):
    return CPU if _place(tensor) == "pinned" else _place(tensor)


def _put(tensor, place):
    _places[tensor.untyped_storage()] = place
    return tensor


def _refuse_in_a_capture(what):
    if _thread.recording is not None:
        raise Objection(f"{what} during a capture")


class Event:
    def __init__(self, enable_timing=False):
        self._timed = enable_timing

    @property
    def ended(self):
        return self._number <= self._stream.reached

    def query(self):
        return self.ended

    def synchronize(self):
        _refuse_in_a_capture("a wait")
        self._stream.reached = max(self._stream.reached, self._number)

    def elapsed_time(self, later):
        if not (self._timed and later._timed and self.ended and later.ended):
            raise Objection("an event's time was read before it ended")
        return 1e3 * (later._time - self._time)


class Stream:
    _handles = itertools.count()

    def __init__(self, device=None):
        self.cuda_stream, self.recorded, self.reached = next(self._handles) % 32, 0, 0

    def record_event(self, event=None):
        event, self.recorded = event or Event(), self.recorded + 1
        event._stream, event._number, event._time = self, self.recorded, time.monotonic()
        return event

    def synchronize(self):
        self.record_event().synchronize()


_default_stream = Stream()


def _current_stream(device=None):
    return _thread.stream or _default_stream


class Graph:
    def replay(self):
        with torch._C.DisableTorchFunction():
            for operation, captured in self.operations:
                result = operation()
                if isinstance(captured, Tensor) and result.data_ptr() != captured.data_ptr():
                    captured.copy_(result)


@contextmanager
def _capture(graph, pool, stream, capture_error_mode):
    graph.operations = _thread.recording = []
    try:
        yield
    finally:
        _thread.recording = None


@contextmanager
def _on_device(device):
    before, _thread.device = _thread.device, _device(device).index
    try:
        yield
    finally:
        _thread.device = before


def _run(operation):
    result = operation()
    if _thread.recording is not None:
        _thread.recording.append((operation, result))
    return result


def _copy(to, source, non_blocking=False):
    ends = _place(to), _place(source)
    if _device_of(to) != _device_of(source):
        _refuse_in_a_capture("a copy between the host and the device")
        if non_blocking and "pinned" not in ends:
            raise Objection("a copy with memory that is not pinned would block")
        if not non_blocking:
            _current_stream().synchronize()
        elif ends[0] == "pinned":
            _arriving[to.untyped_storage()] = _current_stream().record_event()
    return _run(lambda: to.copy_(source))


def _to(tensor, *arguments, non_blocking=False, copy=False, **keywords):
    given = [*arguments, *keywords.values()]
    device = next((_device(each) for each in given if isinstance(each, str | torch.device)), _device_of(tensor))
    dtype = next((each for each in given if isinstance(each, torch.dtype)), tensor.dtype)
    if (device, dtype, copy) == (_device_of(tensor), tensor.dtype, False):
        return tensor
    return _copy(_put(torch.empty_like(tensor, dtype=dtype), device), tensor, non_blocking)


def _adopt(array, device):
    interface = array.__cuda_array_interface__
    memory = (ctypes.c_char * interface["shape"][0]).from_address(interface["data"][0])
    memory.owner = array
    return _put(torch.frombuffer(memory, dtype=torch.uint8), device)


class Devices(TorchFunctionMode):
    def __torch_function__(self, function, _, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, Tensor)]
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            device = _device_of(tensors[0])
            return device if function.__self__.__name__ == "device" else device != CPU
        if name in _NO_VALUES or name == "__set__":
            return function(*arguments, **keywords)
        for tensor in tensors:
            if (event := _arriving.get(tensor.untyped_storage())) and not event.ended:
                raise Objection(f"{name} read a copy from the device before its event")
        special = {
            "to": _to,
            "cpu": lambda tensor: _to(tensor, CPU),
            "copy_": _copy,
            "pin_memory": lambda tensor: _put(tensor.clone(), "pinned"),
        }
        if name in special:
            return special[name](*arguments, **keywords)
        if name == "as_tensor" and hasattr(arguments[0], "__cuda_array_interface__"):
            return _adopt(*arguments, **keywords)
        return self._compute(function, tensors, arguments, keywords)

    def _compute(self, function, tensors, arguments, keywords):
        name, devices = function.__name__, {_device_of(tensor) for tensor in tensors if tensor.dim()}
        if name in ("__getitem__", "__setitem__"):  # an index may be on the host
            devices = {_device_of(tensors[0])}
        if len(devices) > 1:
            raise Objection(f"{name} was given tensors on {devices}")
        place = devices.pop() if devices else _device_of(tensors[0]) if tensors else CPU
        if name in _READS and place != CPU:
            _current_stream().synchronize()
        if keywords.get("device") is not None and _device(keywords["device"]).type != "meta":
            place, keywords["device"] = _device(keywords["device"]), CPU
        if keywords.pop("pin_memory", False):
            place = "pinned"
        if name == "mm" and (out_dtype := keywords.pop("out_dtype", None)):
            arguments = [each.to(out_dtype) for each in arguments]
        result = _run(lambda: function(*arguments, **keywords))
        own = {tensor.untyped_storage() for tensor in tensors}
        for each in tree_leaves(result):
            if isinstance(each, Tensor) and each.untyped_storage() not in own:
                _put(each, place)
        return result


def _install_triton():
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    from tests.interpreter import dot_as_on_tensor_cores, patch_once_a_launch

    patch_once_a_launch()
    InterpreterBuilder.create_dot = dot_as_on_tensor_cores
    one_at_a_time = threading.Lock()  # The interpreter patches Triton's language while it runs.

    def launch(kernel, *arguments, run=InterpretedFunction.run, **keywords):
        def operation():
            tracer = sys.gettrace()
            sys.settrace(None)  # the interpreter makes millions of calls
            with one_at_a_time, torch._C.DisableTorchFunction():
                run(kernel, *arguments, **keywords)
            sys.settrace(tracer)

        if any(each.device == CPU for each in arguments if isinstance(each, Tensor)):
            raise Objection(f"{kernel.fn.__name__} was given a tensor on the host")
        _run(operation)

    InterpretedFunction.run = launch


def _install_copies():
    """The extension's CUDA classes, on its CPU queue. The real ones have their own double, in tests/native."""
    from runtime.paged_kv import _dma
    from runtime.paged_kv.shared import SharedMemory

    class DeviceMemory(SharedMemory):
        def __init__(self, gpu, size, fd=None):
            super().__init__(size, fd)

        def handle(self):
            return self.size, f"/proc/{os.getpid()}/fd/{self.fd}"

        @classmethod
        def open(cls, gpu, handle):
            return cls(gpu, handle[0], os.open(handle[1], os.O_RDWR))

    fence = types.SimpleNamespace(handle=lambda: 0, record=lambda stream: None, relay=lambda: 0)
    _dma.Fence = type("Fence", (), {"__new__": lambda *_: fence, "open": lambda *_: fence})
    _dma.DeviceMemory, _dma.no_cuda_reason = DeviceMemory, None
    _dma.Queue = lambda ends, gpu, use_kernel, queue=_dma.Queue: queue(ends, -1, use_kernel)


class Nccl:
    """gloo, with collectives that a graph records."""

    def __init__(self, store, rank, size, options=None):
        gloo = torch.distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        self.gloo = gloo(store, rank, size, options)
        self.send, self.recv = self.gloo.send, self.gloo.recv

    @staticmethod
    def Options():
        return types.SimpleNamespace(config=types.SimpleNamespace())

    def allreduce(self, *tensors):
        return self._record(self.gloo.allreduce, tensors)

    def allgather(self, *tensors):
        return self._record(self.gloo.allgather, tensors)

    def _record(self, collective, tensors):
        _run(lambda: collective(*tensors).wait())
        return types.SimpleNamespace(wait=lambda: True)


class SymmetricMemory:
    """Its checks are those of torch's `CUDASymmetricMemory.cu` and `CUDASymmetricMemoryOps.cu`."""

    nvlinks = 18  # between each two GPUs

    @classmethod
    def empty_strided_p2p(cls, size, stride, dtype, device):
        buffer = torch.empty_strided(size, stride, dtype=dtype, device=device)
        _symmetric[buffer.untyped_storage()] = {}
        return buffer

    @classmethod
    def rendezvous(cls, tensor, name):
        if (met := _symmetric.get(tensor.untyped_storage())) is None:
            raise Objection("the buffer is not symmetric memory")
        if name not in met:
            _refuse_in_a_capture("a rendezvous")
            group = torch._C._distributed_c10d._resolve_process_group(name)
            store = torch.distributed.PrefixStore(name, group.get_group_store())
            store.set(str(group.rank()), str(tensor.device))
            if len({store.get(str(rank)) for rank in range(group.size())}) < group.size():
                raise Objection("ranks that share a GPU met on symmetric memory")
            met[name] = Nccl(store, group.rank(), group.size()).gloo
        return met[name]

    @classmethod
    def connectivity(cls, device_type, kind):
        gpus = range(torch.cuda.device_count())
        return types.SimpleNamespace(matrix=[[cls.nvlinks * (one != other) for other in gpus] for one in gpus])

    @classmethod
    def one_shot(cls, buffer, own, operation, name, out):
        if cls._alignment(own) != cls._alignment(buffer) or own.shape != buffer.shape:
            raise Objection("the input differs from the buffer in alignment or shape")
        return cls._all_reduce(buffer, own, operation, name, out)

    @classmethod
    def two_shot(cls, buffer, operation, name, out):
        if cls.rendezvous(buffer, name).size() not in (2, 4, 8):
            raise Objection("two-shot has no kernel for this number of ranks")
        return cls._all_reduce(buffer, buffer, operation, name, out)

    @staticmethod
    def _alignment(tensor):
        alignment = math.gcd(16, tensor.nbytes, tensor.storage_offset() * tensor.itemsize)
        if alignment < 4 or not tensor.is_contiguous():
            raise Objection("a tensor is not contiguous and aligned to 4 bytes")
        return alignment

    @classmethod
    def _all_reduce(cls, buffer, own, operation, name, out):
        peers = cls.rendezvous(buffer, name)
        if operation != "sum" or buffer.dtype not in (torch.bfloat16, torch.float32):
            raise Objection(f"there is no kernel for the {operation} of {buffer.dtype}")
        if cls._alignment(out) < cls._alignment(buffer):
            raise Objection("the output is less aligned than the buffer")
        if len({(each.shape, each.dtype, each.device) for each in (buffer, own, out)}) > 1:
            raise Objection("the tensors differ in shape, dtype or device")

        def kernel():
            with torch._C.DisableTorchFunction():
                parts = [torch.empty_like(buffer) for _ in range(peers.size())]
                peers.allgather([parts], [buffer.copy_(own)]).wait()
                return out.copy_(sum(parts))

        return _run(kernel)


def _install_collectives():
    torch.distributed.ProcessGroupNCCL = Nccl
    torch._C._distributed_c10d._SymmetricMemory = SymmetricMemory
    torch._C._distributed_c10d._detect_dma_connectivity = SymmetricMemory.connectivity
    torch.ops.symm_mem.one_shot_all_reduce_copy_out = SymmetricMemory.one_shot
    torch.ops.symm_mem.two_shot_all_reduce_out = SymmetricMemory.two_shot


def _log_lines(log):
    """Appends each line of `runtime` to the log when it first runs, since a worker is ended without warning."""
    fd, seen = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), set()
    package = str(Path(__file__).parents[2] / "runtime")

    def line(frame, event, _):
        if (where := (frame.f_code.co_filename, frame.f_lineno)) not in seen:
            seen.add(where)
            os.write(fd, f"{where[0].removeprefix(package)[1:]}:{where[1]}\n".encode())
        return line

    def call(frame, event, _):
        return line if frame.f_code.co_filename.startswith(package) else None

    threading.settrace(call)
    sys.settrace(call)


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    _install_triton()
    _install_copies()
    _install_collectives()
    if not any("processes.main" in word for word in sys.orig_argv):  # A child needs no transformers.
        import transformers.modeling_rope_utils  # noqa: F401 (it looks for a real GPU as it loads)

    memory = 2**31
    Tensor.record_stream = lambda tensor, stream: None
    torch.Generator = type("Generator", (), {"__new__": lambda *_, real=torch.Generator, **__: real()})
    vars(torch.cuda).update(
        is_available=lambda: True,
        device_count=lambda: 2,
        current_device=lambda: _thread.device,
        device=_on_device,
        get_device_name=lambda device: "double",
        get_device_properties=lambda device: types.SimpleNamespace(
            multi_processor_count=1, major=8, minor=0, uuid=device, total_memory=memory
        ),
        mem_get_info=lambda device: (memory, memory),
        memory_reserved=lambda device: 0,
        memory_allocated=lambda device: 0,
        empty_cache=lambda: None,
        _sleep=lambda cycles: None,
        synchronize=lambda: _current_stream().synchronize(),
        Event=Event,
        Stream=Stream,
        current_stream=_current_stream,
        set_stream=lambda stream: setattr(_thread, "stream", stream),
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=object,
    )

    def run_thread(thread, run=threading.Thread.run):
        with Devices():
            run(thread)

    threading.Thread.run = run_thread
    Devices().__enter__()
    if log := os.environ.get("LINES_RUN"):
        _log_lines(log)
    from runtime.executor import memory as planning

    planning.LEAST_SHARE_TO_SAVE = 0  # so that a tiny model's embedding stays on the host
