"""Replaying a fixed sequence of GPU work without Python."""

from collections.abc import Callable

import torch


class Replay:
    """On a GPU, runs `work` once, which compiles its kernels, and replays it as a CUDA graph from then on."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._warm = device, False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], object]) -> None:
        if self._device.type != "cuda" or not self._warm:
            self._warm = True
            work()
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # Not torch.cuda.graph, which first waits for the device. A feed's threads go on copying meanwhile.
            with torch.cuda.stream(torch.cuda.Stream(self._device)):
                self._graph.capture_begin(capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    self._graph.capture_end()
        self._graph.replay()

    def close(self) -> None:
        """Give back the graph's private pool of memory, which torch would otherwise keep and never use again."""
        if self._graph is not None:
            self._graph.reset()
            self._graph = None
            torch.cuda.empty_cache()
