"""A fitted field as a torch module, to be trained further under any loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from fasthp.errors import InputError
from fasthp.models.coordinate import CoordinateModel
from fasthp.models.file import Contents
from fasthp.models.model import Model, Tensors
from fasthp.models.pyramid import TableModel
from fasthp.models.shelf import ShelvedModel
from fasthp.models.tuned import CHANGES, Tuned
from fasthp.ops.geometry import as_angles

TRAINABLE = TableModel, CoordinateModel, Tuned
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
    """Made by `Field.as_module`. `steps` holds each stored step's parameters, in standard deviations of the map.

    A model that was trained has its `grid` and `network` there. Any other stays as it is, and gets a grid of `changes`.
    """

    def __init__(self, field: AnyField) -> None:
        super().__init__()
        if all(meaning.kind == "class" for meaning in field.contents.meanings):
            raise InputError("a map of classes has no derivatives, so it cannot be a module: use `sample`")
        if any(isinstance(model, ShelvedModel) for model in _models(field.contents)):
            raise InputError("this series is too large to hold in memory, so it cannot be a module: fit fewer steps")
        models = [model if isinstance(model, TRAINABLE) else Tuned(model) for model in _models(field.contents)]
        self._field = type(field)(_with_models(field.contents, models))
        self.steps = nn.ModuleList(
            nn.ParameterDict({name: tensor.clone() for name, tensor in _trained(model).items()}) for model in models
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
        field = _with(self._field, contents=self._contents())
        theta, phi = as_angles(theta, phi, field.device)
        return field.sample(theta=theta, phi=phi, time=time, at=at, fill_gaps=fill_gaps)

    @torch.no_grad()
    def to_field(self) -> AnyField:
        """Return a `Field` that gives what the module gives now. What was trained is in float32."""
        contents = self._contents()
        if isinstance(_models(contents)[0], Tuned):
            models = [
                _with(model, changes=_with(model.changes, table=model.changes.table.clone()))
                for model in _models(contents)
            ]
        else:
            models, contents = [model.copy() for model in _models(contents)], replace(contents, precision="float32")
        # The others stood in where the old model missed a pixel.
        verbatim = {column: kept for column, kept in contents.verbatim.items() if kept.everywhere}
        return type(self._field)(replace(_with_models(contents, models), verbatim=verbatim))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What is not trained, such as masks and motion, follows the parameters to another device."""
        super()._apply(fn, recurse)
        if (device := next(self.parameters()).device) != self._field.device:
            self._field = self._field.to(device)
        return self

    def _contents(self) -> Contents:
        contents = self._field.contents
        steps = [{name: tensor.float() for name, tensor in step.items()} for step in self.steps]  # type: ignore[operator]
        return _with_models(contents, [_reading(*pair) for pair in zip(_models(contents), steps, strict=True)])


def _models(contents: Contents) -> list[Any]:
    return [keyframe.model for keyframe in contents.predictor.keyframes]


def _with_models(contents: Contents, models: Sequence[Model]) -> Contents:
    keyframes = [old._replace(model=model) for old, model in zip(contents.predictor.keyframes, models, strict=True)]
    return replace(contents, predictor=replace(contents.predictor, keyframes=keyframes))


def _trained(model: Model) -> Tensors:
    """An upsampled pyramid's finer grid is a prior's, and stays."""
    names = [CHANGES] if isinstance(model, Tuned) else ["grid", "network"]
    return {name: tensor for name, tensor in model.tensors().items() if name in names}


def _reading(model: TableModel | CoordinateModel | Tuned, tensors: Tensors) -> Model:
    """Return a model that reads these tensors in the place of its own."""
    if isinstance(model, Tuned):
        return _with(model, changes=_with(model.changes, table=tensors[CHANGES]))
    if isinstance(model, TableModel):
        return _with(model, table=tensors["grid"], weights=tensors["network"])
    context = model.context and _with(model.context, table=tensors["grid"])
    return _with(model, weights=tensors["network"], context=context)


def _with(original: Part, **attributes: Any) -> Part:
    """Return a shallow copy with these attributes. `copy` would rebuild a field from its file's form."""
    changed = object.__new__(type(original))
    vars(changed).update(vars(original), **attributes)
    return changed
