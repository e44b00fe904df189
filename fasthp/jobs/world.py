"""The processes that torchrun started, or this one alone."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch

Item = TypeVar("Item")
PATIENCE = timedelta(days=7)  # a rank that has fitted its own maps waits for the others


class World(NamedTuple):
    rank: int
    size: int

    @staticmethod
    def from_environment() -> "World":
        if "LOCAL_RANK" not in os.environ:  # RANK and WORLD_SIZE alone may be a scheduler's
            return World(0, 1)
        return World(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    def device_name(self, asked: str | None) -> str | None:
        """Give each rank a GPU of its own, unless the user named one."""
        import torch

        if self.size > 1 and (asked == "cuda" or (asked is None and torch.cuda.is_available())):
            return f"cuda:{os.environ['LOCAL_RANK']}"
        return asked

    @contextmanager
    def joined(self, device: "torch.device") -> Iterator[None]:
        if self.size == 1:
            yield
            return
        import torch
        import torch.distributed as dist

        if device.type == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        try:
            yield
        finally:
            dist.destroy_process_group()

    def gather(self, items: list[Item]) -> list[Item]:
        """Return the items of all ranks."""
        if self.size == 1:
            return items
        import torch.distributed as dist

        lists: list[list[Item]] = [[] for _ in range(self.size)]
        dist.all_gather_object(lists, items)
        return [item for part in lists for item in part]
