"""A fitted field as a torch module, to be trained further under any loss."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from fasthp.errors import InputError
from fasthp.models.coordinate import CoordinateModel
from fasthp.models.file import Contents
from fasthp.models.interpolant import Interpolant
from fasthp.models.model import Model, Tensors
from fasthp.models.pyramid import TableModel
from fasthp.models.shared import SharedModel
from fasthp.models.shelf import ShelvedModel
from fasthp.ops.geometry import Points, as_angles, outside_transforms, transforming
from fasthp.ops.spline import Spline

Reader = Callable[[Tensors], Model]  # gives a model that reads these tensors in the place of its own
Part = TypeVar("Part")


class Sampled(Protocol):
    """What is needed here of a `Field`."""

    contents: Contents
    device: torch.device

    def __init__(self, contents: Contents) -> None: ...

    def to(self, device: torch.device) -> Self: ...

    @property
    def sample(self) -> Callable[..., Any]: ...


AnyField = TypeVar("AnyField", bound=Sampled)


class FieldModule(nn.Module, Generic[AnyField]):
    """Made by `Field.as_module`. `steps` holds each stored step's tensors, in standard deviations of the map."""

    def __init__(self, field: AnyField) -> None:
        super().__init__()
        if all(meaning.kind == "class" for meaning in field.contents.meanings):
            raise InputError("a map of classes has no derivatives, so it cannot be a module: use `sample`")
        self._start_from(field)
        self.steps = nn.ModuleList(
            nn.ParameterDict({name: tensor.clone() for name, tensor in _trained(keyframe.model).items()})
            for keyframe in field.contents.predictor.keyframes
        )

    def forward(
        self,
        theta: Tensor,
        phi: Tensor,
        time: Any = None,
        *,
        at: Mapping[str, Any] | None = None,
        fill_gaps: bool = False,
    ) -> Tensor:
        """Return `Field.sample`'s [variables, *axes, *points], in the map's unit, on the module's device.

        `theta` is the colatitude and `phi` the longitude, in radians. With one variable there is no axis for it.
        Unless `fill_gaps`, the result is NaN where the input had no value.
        """
        tensors = self._tensors()
        models = [read(own) for read, own in zip(self._readers, tensors, strict=True)]
        field = _with(self._field, contents=self._contents(models))
        theta, phi = as_angles(theta, phi, field.device)
        return field.sample(theta=theta, phi=phi, time=time, at=at, fill_gaps=fill_gaps)

    @torch.no_grad()
    def to_field(self) -> AnyField:
        """Return a `Field` with the parameters as they are now. It is in float32: see `Field.rounded`."""
        tensors, old = self._tensors(), self._field.contents
        models = [_changed(keyframe.model, own) for keyframe, own in zip(old.predictor.keyframes, tensors, strict=True)]
        verbatim = {
            column: kept for column, kept in old.verbatim.items() if kept.everywhere
        }  # the others mended misses
        return type(self._field)(replace(self._contents(models), precision="float32", verbatim=verbatim))

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_readers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_from(self._field)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What is not trained, such as masks and motion, follows the parameters to another device."""
        super()._apply(fn, recurse)
        if (device := next(self.parameters()).device) != self._field.device:
            self._start_from(self._field.to(device))
        return self

    def _start_from(self, field: AnyField) -> None:
        self._field = field
        self._readers = [_reader(keyframe.model) for keyframe in field.contents.predictor.keyframes]

    def _tensors(self) -> list[Tensors]:
        return [{name: tensor.float() for name, tensor in step.items()} for step in self.steps]  # type: ignore[operator]

    def _contents(self, models: list[Model]) -> Contents:
        contents = self._field.contents
        keyframes = [old._replace(model=model) for old, model in zip(contents.predictor.keyframes, models, strict=True)]
        return replace(contents, predictor=replace(contents.predictor, keyframes=keyframes))


class _TrainedInterpolant(Model):
    """The surface that a saved field would have. It is worked out again whenever the pixels have changed.

    That work cannot be differentiated, so the pixels get the gradient of a cubic convolution, which is close to it.
    """

    def __init__(self, model: Interpolant) -> None:
        super().__init__(model.architecture, model.device)
        ((self._name, self._pixels),) = _trained(model).items()
        self._levels, self._linear = model.grids[self._name].levels, model.architecture.linear
        self._values, self._spline = self._pixels, Spline(self._levels, self._pixels, self._linear)

    def reading(self, tensors: Tensors) -> Model:
        pixels = tensors[self._name]
        with outside_transforms():
            values = torch.func.debug_unwrap(pixels).detach()
            if values.shape != pixels.shape:
                raise InputError("vmap cannot batch the pixels of a model on the map's own grid: loop over them")
            if not torch.equal(values, self._values):
                self._values, self._spline = values.clone(), Spline(self._levels, values.contiguous(), self._linear)
        return _with(self, _pixels=pixels)

    def tensors(self) -> Tensors:
        return {self._name: self._pixels}

    def predict(self, points: Points, time: Tensor | None = None, *, detail: bool = True) -> Tensor:
        values = self._spline(points)
        if not (transforming() or (torch.is_grad_enabled() and self._pixels.requires_grad)):
            return values
        return values + self._spline.convolve(self._pixels - self._pixels.detach(), points)


def _with(original: Part, **attributes: Any) -> Part:
    """Return a shallow copy with these attributes. `copy` would rebuild a field from its file's form."""
    changed = object.__new__(type(original))
    vars(changed).update(vars(original), **attributes)
    return changed


def _trained(model: Model) -> Tensors:
    """An upsampled interpolant answers from its finer grid alone. A pyramid's finer grid is a prior's, and stays."""
    tensors = model.tensors()
    if isinstance(model, Interpolant) and "detail" in tensors:
        return {"detail": tensors["detail"]}
    return {name: tensor for name, tensor in tensors.items() if name != "detail"}


def _reader(model: Model) -> Reader:
    if isinstance(model, TableModel):
        return lambda tensors: _with(model, table=tensors["grid"], weights=tensors["network"])
    if isinstance(model, CoordinateModel):
        return lambda tensors: _with(
            model, weights=tensors["network"], context=model.context and _with(model.context, table=tensors["grid"])
        )
    if isinstance(model, Interpolant):
        return _TrainedInterpolant(model).reading
    if isinstance(model, SharedModel):
        features = _reader(model.features)
        return lambda tensors: _with(
            model,
            features=features(tensors),
            basis=tensors["basis"],
            poles=tensors["poles"],
            weights=tensors["network"],
        )
    assert isinstance(model, ShelvedModel), model
    raise InputError("this series is too large to hold in memory, so it cannot be a module: fit fewer of its steps")


def _changed(model: Model, tensors: Tensors) -> Model:
    if "detail" in tensors:  # the map's own grid changes as the finer one does at its cells
        assert isinstance(model, Interpolant)
        own, finer = model.grids["grid"], model.grids["detail"]
        changes = _with(finer, table=tensors["detail"] - finer.table).at_cells(own.levels.rings[0])
        tensors = tensors | {"grid": own.table + changes.T}
    return model.architecture.build(model.device).load(model.tensors() | tensors)
