"""How the CPU kernels are compiled and called.

A parallel kernel takes a range of tasks first, and `run` deals those out to torch's threads. Numba's own `prange` would
bring a second set of threads, which ends any forked child that uses it, and takes far longer to compile and to load.
"""

from collections.abc import Callable, Sized
from pathlib import Path
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from fasthp.compiling import cached_jit, digest_of
from fasthp.kernels import operands
from fasthp.ops.threads import START_TEAM, with_team

_DIGEST = digest_of([*Path(__file__).parent.glob("*.py"), Path(operands.__file__)])
_FUSED = {"contract"}  # only: the kernels test for NaN, which full fast-math would assume away
_allocating = cached_jit(_DIGEST, inner=True, fastmath=_FUSED)
# These allocate nothing, so they can do without reference counts, which would take half of their time.
serial = cached_jit(_DIGEST, inner=True, _nrt=False, fastmath=_FUSED)
inline = cached_jit(_DIGEST, inner=True, _nrt=False, forceinline=True, fastmath=_FUSED)
reordering = cached_jit(_DIGEST, inner=True, _nrt=False, fastmath=_FUSED | {"reassoc"})  # lets sums become SIMD code

_UNROLLED = (1, 2, 3, 4, 8)  # each costs a compilation; all other counts share one
_TURNS = 8  # in which a thread takes its share of the tasks, so that others can make up for a slow one
_WORD, _INT = ir.IntType(64), ir.IntType(32)

threads = torch.get_num_threads  # so `torch.set_num_threads` and OMP_NUM_THREADS govern the whole fit


def run(kernel: Callable[..., int], tasks: int, *arguments: Any) -> None:
    """Call a parallel kernel on `range(tasks)`, passing tensors as arrays that share their memory."""
    arrays = [argument.numpy(force=True) if isinstance(argument, Tensor) else argument for argument in arguments]
    if with_team(
        kernel, tasks, lambda count: kernel(START_TEAM, count, tasks, tasks // (count * _TURNS) or 1, *arrays)
    ):
        raise MemoryError("a CPU kernel found no memory")


def parallel(function: Callable[..., None]) -> Any:
    """Compile `function(tasks: range, ...)` for `run`."""
    kernel = _allocating(function)

    @intrinsic
    def on_team(typing: Any, start: Any, count: Any, job: Any) -> Any:
        call = types.Dispatcher(kernel).get_call_type(typing, (types.range_state64_type, *job[2:]), {})

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            start, count, job = values
            # What the threads share: the next task, whether one has failed, and the job.
            shared = cgutils.make_anonymous_struct(builder, [_WORD(0), cgutils.false_byte, job])
            shared = cgutils.alloca_once_value(builder, shared)
            worker = _worker(context, builder.module, kernel.overloads[call.args], shared.type)
            starting = ir.FunctionType(ir.VoidType(), [worker.type, shared.type, _INT, _INT])
            start = builder.inttoptr(start, starting.as_pointer())
            builder.call(start, [worker, shared, builder.trunc(count, _INT), _INT(0)])
            return builder.load(cgutils.gep_inbounds(builder, shared, 0, 1))

        return types.uint8(start, count, job), generate

    def launch(start: int, count: int, *job: Any) -> Any:
        return on_team(start, count, job)

    launch.__qualname__ = f"{Path(function.__code__.co_filename).stem}{function.__name__}"
    return cached_jit(_DIGEST, nogil=True)(launch)


def _worker(context: Any, module: ir.Module, kernel: Any, shared_type: ir.Type) -> ir.Function:
    """Return what each thread runs: the compiled `kernel`, on the next few tasks until there are none."""
    context.add_linking_libs([kernel.library])
    worker = ir.Function(module, ir.FunctionType(ir.VoidType(), [shared_type]), module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    following, failed, job = (cgutils.gep_inbounds(builder, worker.args[0], 0, field) for field in range(3))
    total, turn, *arguments = cgutils.unpack_tuple(builder, builder.load(job), len(job.type.pointee))
    for index, kind in enumerate(kernel.signature.args[1:]):
        if isinstance(kind, types.Array):  # the caller keeps it alive, so threads need not fight over its count
            array = context.make_array(kind)(context, builder, arguments[index])
            array.meminfo = cgutils.get_null_value(array.meminfo.type)
            arguments[index] = array._getvalue()
    take, work, done = (worker.append_basic_block() for _ in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        first = builder.atomic_rmw("add", following, turn, "monotonic")
        builder.cbranch(builder.icmp_signed("<", first, total), work, done)
    with builder.goto_block(work):
        tasks, stop = context.make_helper(builder, types.range_state64_type), builder.add(first, turn)
        tasks.start, tasks.step = first, _WORD(1)
        tasks.stop = builder.select(builder.icmp_signed("<", stop, total), stop, total)
        given = [tasks._getvalue(), *arguments]
        status, _ = context.call_internal_no_propagate(builder, kernel.fndesc, kernel.signature, given)
        with builder.if_then(status.is_error):
            builder.store(cgutils.true_byte, failed)
        builder.branch(take)
    with builder.goto_block(done):
        builder.ret_void()
    return worker


def given(buffer: Tensor | None) -> Tensor:
    """Stand an empty buffer in for None, which would cost another compilation."""
    return torch.empty(0, 0, dtype=torch.float32) if buffer is None else buffer


def constant(count: int) -> Sized:
    """Carry `count` as a length: a tuple's is part of its type, so Numba unrolls loops over it."""
    return (0,) * count if count in _UNROLLED else np.empty(count, np.uint8)
