"""The same models without fasthp's kernels."""

import math
from collections.abc import Callable
from itertools import pairwise

import healpy
import numpy as np
import torch
from torch import Tensor, nn

from fasthp.fitting.step import Sampler
from fasthp.models.decoder import DecoderArchitecture
from fasthp.models.model import NetworkArchitecture
from fasthp.models.pyramid import PyramidArchitecture
from fasthp.ops.cpu.wide import TRAINING_DTYPE
from fasthp.ops.graph import Replay
from fasthp.sphere.grids import healpix_rings
from fasthp.sphere.levels import HealpixLevels

REPLICAS = 256
REPLICATED_ROWS = 16380  # the levels up to Nside 32


def nsides_of(architecture: PyramidArchitecture) -> tuple[int, ...]:
    assert isinstance(architecture.levels, HealpixLevels)
    return architecture.levels.nsides


def plain_mlp(architecture: NetworkArchitecture, inputs: int | None = None) -> nn.Sequential:
    sizes = [inputs or architecture.network.inputs, *[architecture.width] * architecture.depth]
    hidden = (module for a, b in pairwise(sizes) for module in (nn.Linear(a, b), nn.ReLU()))
    return nn.Sequential(*hidden, nn.Linear(architecture.width, architecture.outputs))


def autocast(device: torch.device) -> torch.autocast:
    enabled = device.type == "cuda" or torch.bfloat16 == TRAINING_DTYPE
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


class PaperRecipe(nn.Module):
    """As the paper's authors train: healpy on the host for each level and batch, gathers, dense AdamW, float32."""

    def __init__(self, architecture: PyramidArchitecture, nside: int, values: Tensor, batch_size: int) -> None:
        super().__init__()
        self.nside, self.nsides, self.values, self.batch_size = nside, nsides_of(architecture), values, batch_size
        self.grids = nn.ParameterList(1e-2 * torch.randn(12 * n**2, architecture.features) for n in self.nsides)
        self.mlp = plain_mlp(architecture)
        self.to(values.device)
        self.optimiser = torch.optim.AdamW(self.parameters(), 3e-3, (0.9, 0.99))

    def forward(self, pixels: Tensor) -> Tensor:
        angles, features = healpy.pix2ang(self.nside, pixels.cpu().numpy(), nest=True), []
        for nside, grid in zip(self.nsides, self.grids, strict=True):
            rows, weights = (
                torch.from_numpy(part).to(grid.device) for part in healpy.get_interp_weights(nside, *angles)
            )
            features.append((grid[rows] * weights.float()[..., None]).sum(0))
        return self.mlp(torch.cat(features, 1))[:, 0]

    def step(self) -> None:
        pixels = torch.randint(len(self.values), (self.batch_size,))
        self.optimiser.zero_grad()
        nn.functional.mse_loss(self(pixels), self.values[pixels]).backward()
        self.optimiser.step()


class TunedTorch(nn.Module):
    """What a skilled user gets from plain PyTorch, on fasthp's batches.

    Each pixel's ring and longitude, and each ring's neighbours on every level, are tables on the device.
    The lookup, the network and the loss are compiled together under autocast, Adam is fused, and on a GPU the
    step is a CUDA graph. There, samples also read copies of the coarse levels, which spreads the
    atomics of the backward pass. The special case at the poles is left out, in this baseline's favour.
    """

    coordinates: Tensor
    cells: Tensor
    shares: Tensor

    def __init__(self, architecture: PyramidArchitecture, sampler: Sampler) -> None:
        super().__init__()
        self.sampler, self.skip = sampler, architecture.skip
        self.replicated_rows = min(REPLICATED_ROWS, architecture.rows) if sampler.store.ids.is_cuda else 0
        self.table = nn.Parameter(1e-2 * torch.randn(architecture.rows, architecture.features))
        self.padding = -architecture.network.inputs % 8  # tensor cores want multiples of 8
        self.mlp = plain_mlp(architecture, architecture.network.inputs + self.padding)
        for name, table in _tables(architecture, math.isqrt(sampler.store.grid.size // 12)).items():
            self.register_buffer(name, torch.from_numpy(table))
        self.device = sampler.store.ids.device
        self.to(self.device)
        on_gpu = self.device.type == "cuda"
        self.optimiser = torch.optim.Adam(self.parameters(), 3e-3, (0.9, 0.99), 1e-15, fused=True, capturable=on_gpu)
        self._loss: Callable[..., Tensor] = torch.compile(self.loss, dynamic=False)
        self._replay = Replay(self.device)

    def stencils(self, pixels: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Return the western and eastern rows, the eastern shares and the rings' shares, each [n, levels, 2 rings]."""
        ring, turns = self.coordinates[pixels].unbind(1)
        offset, count = self.cells[ring.int()].unbind(-1)  # [n, levels, 2 rings]
        shift, share = self.shares[ring.int()].unbind(-1)
        along = turns[:, None, None] * count - shift
        west, east_share = along.floor().int(), along - along.floor()
        return [offset + west % count, offset + (west + 1) % count], east_share, share

    def features(self, pixels: Tensor) -> Tensor:
        """Return [n, levels, features]."""
        table: Tensor = self.table
        rows, east_share, share = self.stencils(pixels)
        if self.replicated_rows:
            table = torch.cat([table, table[: self.replicated_rows].repeat(REPLICAS, 1)])
            copy = len(self.table) + torch.arange(len(pixels), device=pixels.device) % REPLICAS * self.replicated_rows
            rows = [torch.where(row < self.replicated_rows, row + copy[:, None, None], row) for row in rows]
        mixed = torch.lerp(table[rows[0]], table[rows[1]], east_share[..., None])
        return (mixed * share[..., None]).sum(2)

    def forward(self, pixels: Tensor) -> Tensor:
        features = self.features(pixels)
        with autocast(self.device):
            outputs = self.mlp(nn.functional.pad(features.flatten(1), (0, self.padding)))[:, 0].float()
        return outputs + features[..., 0].sum(1) if self.skip else outputs

    def loss(self, tiles: Tensor, targets: Tensor) -> Tensor:
        pixels = (tiles[:, None] * self.sampler.tile + torch.arange(self.sampler.tile, device=tiles.device)).flatten()
        return ((self(pixels) - targets[0].nan_to_num()) * ~targets[0].isnan()).square().mean()

    def step(self) -> None:
        self._replay(self._step)

    def _step(self) -> None:
        self.optimiser.zero_grad()
        self._loss(*self.sampler.draw()).backward()
        self.optimiser.step()


class TorchDecoder(TunedTorch):
    """The default model. In this baseline's favour, it trains on the pixels themselves and asks no teacher."""

    def __init__(self, architecture: DecoderArchitecture, sampler: Sampler) -> None:
        sizes = {name: getattr(architecture, name) for name in ("features", "width", "depth", "outputs")}
        super().__init__(PyramidArchitecture(levels=architecture.pyramids["grid"], skip=False, **sizes), sampler)
        self.padding = -architecture.network.inputs % 8
        self.mlp = plain_mlp(architecture, architecture.network.inputs + self.padding).to(self.device)
        on_gpu = self.device.type == "cuda"
        self.optimiser = torch.optim.Adam(self.mlp.parameters(), 2e-3, (0.9, 0.99), fused=True, capturable=on_gpu)
        self.descent = torch.optim.SGD([self.table], sampler.batch_size / 8, fused=True)

    def forward(self, pixels: Tensor) -> Tensor:
        rows, east_share, share = self.stencils(pixels)
        cells = self.table[torch.stack(rows, 3).flatten(1)]  # [n, corners, features]
        weights = (torch.stack([1 - east_share, east_share], 3) * share[..., None]).flatten(1)
        sums = (cells[..., 0] * weights).sum(1)
        cells = (cells - nn.functional.pad(sums[:, None, None], (0, cells.shape[2] - 1))).flatten(1)
        scales = (cells.square().mean(1) + 1e-36).sqrt()
        inputs = nn.functional.pad(torch.cat([cells / scales[:, None], 4 * weights - 1], 1), (0, self.padding))
        with autocast(self.device):
            return sums + scales * self.mlp(inputs)[:, 0].float()

    def _step(self) -> None:
        self.descent.zero_grad()
        super()._step()
        self.descent.step()


class TinyCudaNN:
    """tiny-cuda-nn's PyTorch module with a pyramid's levels, features, network and about its cells, on its batches.

    In its favour, the grid has two dimensions and no collisions, and the pixels' coordinates are a table.
    """

    def __init__(self, architecture: PyramidArchitecture, sampler: Sampler, *, jit: bool) -> None:
        import tinycudann  # type: ignore[import-not-found]

        nsides, grid = nsides_of(architecture), sampler.store.grid
        encoding = {"otype": "DenseGrid", "n_levels": len(nsides), "n_features_per_level": architecture.features}
        encoding |= {"base_resolution": 4, "per_level_scale": (math.sqrt(0.75) * nsides[-1]) ** (1 / (len(nsides) - 1))}
        network: dict[str, object] = {"otype": "FullyFusedMLP", "activation": "ReLU", "output_activation": "None"}
        network |= {"n_neurons": architecture.width, "n_hidden_layers": architecture.depth}
        self.model, self.sampler = tinycudann.NetworkWithInputEncoding(2, 1, encoding, network), sampler
        self.model.jit_fusion = jit
        theta, phi = healpy.pix2ang(math.isqrt(grid.size // 12), np.arange(grid.size), nest=True)
        coordinates = np.stack([phi / (2 * math.pi), theta / math.pi], 1, dtype=np.float32, casting="same_kind")
        self.coordinates = torch.from_numpy(coordinates).to(sampler.store.ids.device)
        self.optimiser = torch.optim.Adam(self.model.parameters(), 1e-2, (0.9, 0.99), 1e-15, fused=True)

    def __call__(self, pixels: Tensor) -> Tensor:
        return self.model(self.coordinates[pixels])[:, 0].float()

    def differentiate(self) -> None:
        tiles, (targets,) = self.sampler.draw()
        outputs = self.model(self.coordinates.view(-1, self.sampler.tile, 2)[tiles].flatten(0, 1))[:, 0]
        self.optimiser.zero_grad()
        # A mean's gradient would vanish in float16, and Adam does not mind the scale.
        outputs.backward(((outputs.detach() - targets).nan_to_num_() / 4096).to(outputs.dtype))

    def step(self) -> None:
        self.differentiate()
        self.optimiser.step()


def _tables(architecture: PyramidArchitecture, nside: int) -> dict[str, np.ndarray]:
    data, cells, shares, offset = healpix_rings(nside), [], [], 0
    for grid in architecture.levels.rings:
        above = np.clip(np.searchsorted(grid.theta, data.theta, side="right") - 1, 0, len(grid.theta) - 2)
        pair = np.stack([above, above + 1], 1)
        south = np.clip((data.theta - grid.theta[above]) / np.diff(grid.theta)[above], 0, 1)
        cells.append(np.stack([offset + grid.start[pair], grid.count[pair]], 2))
        shares.append(np.stack([grid.shifted[pair] / 2, np.stack([1 - south, south], 1)], 2))
        offset += grid.cells
    ring = np.repeat(np.arange(len(data.count), dtype=np.int32), data.count)
    turns = (np.arange(data.cells) - (data.start - data.shifted / 2)[ring]) / data.count[ring]
    coordinates = np.stack([ring, turns], 1, dtype=np.float32, casting="unsafe")
    return {
        "coordinates": coordinates[healpy.nest2ring(nside, np.arange(data.cells))],
        "cells": np.stack(cells, 1).astype(np.int32),
        "shares": np.stack(shares, 1).astype(np.float32),
    }


def mlp_alone(architecture: NetworkArchitecture, batch_size: int, device: torch.device) -> Callable[[], object]:
    """Return the network's forward and backward pass, to its inputs too, with no grid and no optimiser."""
    inputs = architecture.network.inputs + -architecture.network.inputs % 8
    mlp, targets = plain_mlp(architecture, inputs).to(device), torch.randn(batch_size, 1, device=device)
    features = torch.randn(batch_size, inputs, device=device, requires_grad=True)

    def loss() -> Tensor:
        with autocast(device):
            return (mlp(features).float() - targets).square().mean()

    compiled = torch.compile(loss, dynamic=False)
    return lambda: torch.autograd.grad(compiled(), [features, *mlp.parameters()])
