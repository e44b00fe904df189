"""`Field.as_module`, for every kind of model."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
import xarray as xr

from fasthp import Field, InputError, fit_field, load_field
from fasthp.models.model import Keyframe, Normalisation, Predictor
from fasthp.models.shared import SharedArchitecture
from fasthp.models.shelf import shelving
from tests.fitting.test_pinned import healpix, latlon
from tests.models.test_grid_modules import angles
from tests.models.test_stored_files import STORED

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # within torch


def shared():
    contents = fit_field(xr.Dataset({"a": latlon(), "b": latlon() ** 2}), field="all", device="cpu").contents
    shape = SharedArchitecture(level=contents.architecture.level, outputs=2, read=1, words=100, width=4, depth=1)
    model = shape.build(torch.device("cpu"))
    model.load({name: torch.randn_like(tensor) / 3 for name, tensor in model.tensors().items()})
    return Field(replace(contents, predictor=Predictor([Keyframe(model, Normalisation((1, 2), (3, 4)))])))


FITTED = {
    "own grid": lambda: fit_field(healpix(16, gap=True), nest=True, device="cpu"),
    "winds": lambda: fit_field(xr.Dataset({"u10": latlon(), "v10": 2 - latlon()}), field="all", device="cpu"),
    "upsampled": lambda: fit_field(latlon(), upsample=2, device="cpu"),
    "context": lambda: fit_field(latlon(), model="mlp", context=9, width=16, steps=3, device="cpu"),
    "shared": shared,
}
KINDS = [*FITTED, "v2_series", "v2_upsampled", "v2_hashgrid", "v2_siren", "v2_timed"]
KINDS += ["v3_decoder", "v3_series", "v3_int4", "v3_reduced", "v3_curvilinear"]


def field_of(kind):
    return FITTED[kind]() if kind in FITTED else load_field(STORED / f"model_{kind}.safetensors", "cpu")


@pytest.mark.parametrize("kind", KINDS)
def test_a_module_equals_its_field_learns_and_is_saved(kind, tmp_path):
    field, (theta, phi) = field_of(kind), angles(1500)
    when = {"time": 2.5} if field.info.times else {}
    module, start = field.as_module(), field.sample(theta=theta, phi=phi, **when)
    known = ~start.isnan()
    size = start[known].std()
    torch.testing.assert_close(module(theta, phi, **when), start, equal_nan=True, rtol=0, atol=1e-4 * size)
    wanted = start + 0.1 * size * (1 + theta.cos()).to(start)

    def loss():
        return ((module(theta, phi, **when) - wanted)[known] / size).square().mean()

    # The gradient predicts the change of the loss over a short step along it.
    before, parameters = loss(), list(module.parameters())
    before.backward()
    step = 0.01 * before.item() / sum(one.grad.square().sum() for one in parameters if one.grad is not None)
    torch.optim.SGD(parameters, step).step()
    assert (before - loss()).item() == pytest.approx(0.01 * before.item(), rel=0.1)

    module.to_field().save(tmp_path / "tuned")
    saved = load_field(tmp_path / "tuned", "cpu").sample(theta=theta, phi=phi, **when)
    with torch.no_grad():
        tuned = module(theta, phi, **when)
    torch.testing.assert_close(saved, tuned, equal_nan=True, rtol=0, atol=1e-5 * size)
    torch.testing.assert_close(field.sample(theta=theta, phi=phi, **when), start, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["own grid", "upsampled"])
def test_changes_reach_the_maps_own_pixels_and_are_a_copy(kind):
    field = field_of(kind)
    module = field.as_module()
    next(module.parameters()).data += 0.5
    scale = field.contents.predictor.keyframes[0].normalisation.scales[0]
    tuned = module.to_field()
    next(module.parameters()).data += 1
    for same in tuned, tuned.as_module().to_field(), tuned.rounded("float16"):
        np.testing.assert_allclose(same.render(), field.render() + 0.5 * scale, atol=0.02)
    assert "fine-tuned" in repr(tuned)


@pytest.mark.parametrize("kind", ["own grid", "winds", "v3_decoder", "v2_upsampled", "v2_siren"])
def test_a_module_and_sample_work_under_torch_func(kind):
    field, (theta, phi) = field_of(kind), angles(4)

    def sampled(theta):
        return field.sample(theta=theta, phi=phi, fill_gaps=True).sum()

    found = torch.func.jacfwd(sampled)(theta)
    (expected,) = torch.autograd.grad(sampled(theta.requires_grad_()), theta)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, check_dtype=False)
    module = field.as_module()

    def one(parameters, *point):
        return torch.func.functional_call(module, parameters, point, {"fill_gaps": True}).sum()

    parameters = dict(module.named_parameters())
    each, slopes = torch.func.vmap(torch.func.grad(one, (0, 1)), (None, 0, 0))(parameters, theta.detach(), phi)
    torch.testing.assert_close(slopes, expected, rtol=1e-3, atol=1e-4)
    one(parameters, theta, phi).backward()
    for name, parameter in parameters.items():
        torch.testing.assert_close(each[name].sum(0), parameter.grad, rtol=1e-3, atol=1e-4)


def test_a_module_is_copied_pickled_and_cast():
    module, (theta, phi) = field_of("own grid").as_module(), angles(20)
    next(module.parameters()).data += 1
    for other in copy.deepcopy(module).double(), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(other(theta, phi), module(theta, phi), equal_nan=True)


def test_classes_and_a_series_on_disk_are_refused():
    with pytest.raises(InputError, match="classes"):
        fit_field(latlon().round().assign_attrs(flag_values=[0]), device="cpu").as_module()
    contents = field_of("v3_series").contents
    shelve = shelving(contents.architecture, contents.precision, torch.device("cpu"))
    keyframes = [keyframe._replace(model=shelve(keyframe.model)) for keyframe in contents.predictor.keyframes]
    with pytest.raises(InputError, match="too large"):
        Field(replace(contents, predictor=replace(contents.predictor, keyframes=keyframes))).as_module()
