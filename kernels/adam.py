"""AdamW on the entries that have a gradient, clearing that gradient as it goes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fasthp.kernels import operands, tuning
from fasthp.kernels.operands import Adam, AdamState

COARSE_PAGES = tl.constexpr(operands.COARSE_ROWS >> operands.PAGE_BITS)
FIXED_POINT_UNIT = tl.constexpr(operands.FIXED_POINT_UNIT)


@triton.jit
def update(state: tl.tuple, settings: tl.tuple, clock: tl.tensor, index: tl.tensor, live: tl.tensor) -> None:
    values, gradients, squares, means = state
    rate, beta1, beta2, epsilon, decay = settings
    rate, step = rate * tl.load(clock), tl.load(clock + 1)
    gradient = tl.load(gradients + index, mask=live, other=0)
    if gradient.dtype == tl.int64:
        gradient = gradient.to(tl.float32) * FIXED_POINT_UNIT
    # Masks that are the same along a row keep the loads and stores wide.
    live &= tl.max((gradient != 0).to(tl.int32), 1, keep_dims=True) > 0
    moved = (gradient != 0) & (tl.abs(gradient) < float("inf"))
    value, square = tl.load(values + index, mask=live), tl.load(squares + index, mask=live)
    square = tl.where(moved, beta2 * square + (1 - beta2) * gradient * gradient, square)
    if means is not None:
        mean = tl.load(means + index, mask=live)
        mean = tl.where(moved, beta1 * mean + (1 - beta1) * gradient, mean)
        tl.store(means + index, mean, mask=live)
        gradient = mean / (1 - tl.exp(step * tl.log(beta1)))
    change = gradient / (tl.sqrt(square / (1 - tl.exp(step * tl.log(beta2)))) + epsilon) + decay * value
    tl.store(values + index, tl.where(moved, value - rate * change, value), mask=live)
    tl.store(squares + index, square, mask=live)
    tl.store(gradients + index, 0, mask=live)


@triton.jit
def dense_kernel(state: tl.tuple, settings: tl.tuple, clock: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    update(state, settings, clock, index, index < size)


@triton.jit(do_not_specialize=["pages", "chunks"])
def touched_kernel(
    state: tl.tuple,
    settings: tl.tuple,
    clock: tl.tensor,
    touched: tl.tensor,
    queue: tl.tensor,
    pages: tl.tensor,
    chunks: tl.tensor,
    QUADS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """List the marked pages among BLOCK, then update those alone, in groups of four values."""
    # Runs of 32 pages are dealt out in turn, so that the fully marked coarse levels are shared among programs.
    slot = tl.arange(0, BLOCK)
    page = ((slot >> 5) * chunks + tl.program_id(0)) * 32 + (slot & 31)
    marked = (tl.load(touched + page, mask=page < pages, other=0) != 0) | (page < tl.minimum(pages, COARSE_PAGES))
    queue += tl.program_id(0).to(tl.int64) * BLOCK
    tl.store(queue + tl.cumsum(marked.to(tl.int32), 0) - 1, page, mask=marked)
    quads = tl.sum(marked.to(tl.int32)) * QUADS
    tl.debug_barrier()
    tl.store(touched + page, 0, mask=marked)
    start = 0
    while start < quads:
        quad = start + tl.arange(0, STEP)
        listed = tl.load(queue + quad // QUADS, mask=quad < quads, other=0).to(tl.int64)
        index = (listed * QUADS + quad % QUADS)[:, None] * 4 + tl.arange(0, 4)[None, :]
        update(state, settings, clock, index, (quad < quads)[:, None])
        start += STEP


def adam(state: AdamState, settings: Adam, clock: Tensor) -> None:
    """Take one step. `clock` holds a factor for the rate and the step's number, from 1, as float32.

    An entry whose gradient is zero or not finite is left as it is. With `touched`, the rows are whole pages.
    """
    tensors, numbers = tuple(state[:4]), tuple(map(float, settings))
    if state.touched is None:
        launch, size = tuning.launches(clock.device)["adam_dense"], state.values.numel()
        dense_kernel[(triton.cdiv(size, launch.block),)](tensors, numbers, clock, size, **launch.options())
        return
    launch, pages = tuning.launches(clock.device)["adam_touched"], len(state.touched)
    chunks = triton.cdiv(pages, launch.block)
    touched_kernel[(chunks,)](
        tensors,
        numbers,
        clock,
        state.touched,
        clock.new_empty(chunks * launch.block, dtype=torch.int32),
        pages,
        chunks,
        QUADS=(state.values.shape[1] << operands.PAGE_BITS) // 4,
        STEP=32 * launch.warps,
        **launch.options(),
    )
