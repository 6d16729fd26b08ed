import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support import assert_trees_close, make_mesh, relative_error

from jaxmem.batch_norm import SyncBatchNorm, convert_model

RNG = np.random.default_rng(0)
X = (
    RNG.normal(size=(24, 3, 5)) * RNG.uniform(1, 3, (24, 1, 1)) + RNG.normal(size=(24, 1, 5))
).astype(np.float32)
WEIGHTS = RNG.normal(size=X.shape).astype(np.float32)
VARIABLES = {
    group: {name: RNG.uniform(0.5, 2, 5).astype(np.float32) for name in names}
    for group, names in dict(params=("scale", "bias"), batch_stats=("mean", "var")).items()
}


def mapped(function, devices, in_specs, out_specs, check_vma=True):
    mesh = make_mesh(devices)
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma
    )


def applier(layer):
    def apply(params, x, mask=None):
        variables = VARIABLES | {"params": params}
        y, updates = layer.apply(variables, x, mask=mask, mutable="batch_stats")
        return y, updates["batch_stats"]

    return apply


def results(apply, x=X, weights=WEIGHTS, *mask):
    """Returns the output, the running statistics and all gradients."""

    def loss(params, x):
        y, stats = apply(params, x, *mask)
        return (weights * jnp.sin(y)).sum(), (y, stats)

    gradients, (y, stats) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(VARIABLES["params"], x)
    return dict(y=y, stats=stats, d_params=gradients[0], d_x=gradients[1])


@functools.cache
def whole_batch():
    return results(applier(nn.BatchNorm(False, momentum=0.9, use_fast_variance=False)))


def assert_same(actual, expected):
    for name in expected:
        assert_trees_close(actual[name], expected[name], 1e-5)


SYNC = SyncBatchNorm(False, momentum=0.9, axis_name="data")


@pytest.mark.parametrize(("devices", "check_vma"), [(1, True), (2, False), (3, True), (8, False)])
def test_it_equals_batch_norm_of_the_whole_batch(devices, check_vma):
    apply = mapped(applier(SYNC), devices, (P(), P("data")), (P("data"), P()), check_vma)
    assert_same(results(apply), whole_batch())


def test_gradients_taken_inside_pmap_follow_its_conventions():
    def gradients(x, weights):
        def loss(params, x):
            return (weights * jnp.sin(applier(SYNC)(params, x)[0])).sum()

        d_params, d_x = jax.grad(loss, (0, 1))(VARIABLES["params"], x)
        return lax.psum(d_params, "data"), d_x

    shards = (x.reshape(3, 8, 3, 5) for x in (X, WEIGHTS))
    d_params, d_x = jax.pmap(gradients, "data", out_axes=(None, 0))(*shards)
    assert_trees_close(d_params, whole_batch()["d_params"], 1e-5)
    assert relative_error(d_x.reshape(X.shape), whole_batch()["d_x"]) < 1e-5


def test_uneven_shards_count_only_their_real_rows():
    real = np.arange(40).reshape(4, 10) % 10 < np.array([[10], [0], [5], [9]])
    real, x, weights = real.ravel(), np.full((40, 3, 5), 1e3, np.float32), np.zeros((40, 3, 5))
    x[real], weights[real] = X, WEIGHTS
    apply = mapped(applier(SYNC), 4, (P(), P("data"), P("data")), (P("data"), P()))
    found = results(apply, x, weights, real[:, None, None])
    assert not found["d_x"][~real].any()
    assert_same(found | {k: found[k][real] for k in ("y", "d_x")}, whole_batch())


def test_a_batch_of_padding_leaves_the_running_statistics():
    found = results(applier(SyncBatchNorm(False)), X, WEIGHTS, np.zeros((24, 1, 1), bool))
    assert_trees_close(found["stats"], VARIABLES["batch_stats"], 0)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))


@pytest.mark.parametrize(("dtype", "offset"), [("float32", 10_000), ("bfloat16", 30)])
def test_the_variance_survives_a_large_mean(dtype, offset):
    x = jnp.asarray(offset + np.random.default_rng(1).normal(size=(64, 256, 5)), dtype)
    layer = SyncBatchNorm(False, momentum=0, axis_name="data", dtype=dtype)
    y, stats = jax.jit(mapped(applier(layer), 8, (P(), P("data")), (P("data"), P())))(
        VARIABLES["params"], x
    )
    assert (y.dtype, stats["var"].dtype) == (dtype, np.float32)
    np.testing.assert_allclose(stats["var"], np.float64(x).var(axis=(0, 1)), rtol=1e-3)


@pytest.mark.parametrize("check_vma", [True, False])
def test_one_collective_forward_and_one_backward(check_vma):
    def loss(x):
        return jnp.sin(applier(SYNC)(VARIABLES["params"], x)[0]).sum(axis=(1, 2))

    def collectives(function):
        program = jax.jit(mapped(function, 4, P("data"), P("data"), check_vma)).lower(X).as_text()
        return re.findall(r"stablehlo\.(all_\w+|reduce_scatter|collective\w+)", program)

    assert collectives(loss) == ["all_reduce"]
    assert collectives(jax.grad(lambda x: loss(x).sum())) == ["all_reduce"] * 2


def test_flaxs_other_options_mean_the_same():
    for options in dict(axis=(1, 2), use_scale=False), dict(axis=1, use_bias=False, epsilon=0.1):
        theirs, ours = nn.BatchNorm(**options), SyncBatchNorm(**options)
        variables = jax.tree.map(lambda x: x + 0.5, theirs.init(jax.random.key(0), X, False))
        for running in True, False:
            a, b = (x.apply(variables, X, running, mutable="batch_stats") for x in (ours, theirs))
            assert_trees_close(a, b, 1e-5)


class Network(nn.Module):
    norm: type = nn.BatchNorm

    @nn.compact
    def __call__(self, x, train=True):
        x = self.norm(not train)(nn.Dense(5)(x))
        return nn.remat(lambda _, x: self.norm(momentum=0.5)(x * x, not train))(self, x)


class Outer(nn.Module):
    def setup(self):
        self.body = Network()

    def features(self, x):
        return self.body(x)


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_and_its_conversion_share_no_trace_of_a_jitted_part(order):
    part = nn.jit(Network)

    class Whole(nn.Module):
        @nn.compact
        def __call__(self, x):
            return part()(x)

    variables = jax.jit(Whole().init)(jax.random.key(0), X)

    def is_synchronized(model):
        apply = mapped(
            lambda x: model.apply(variables, x, mutable=True)[0], 4, P("data"), P("data")
        )
        return "all_reduce" in jax.jit(apply).lower(X).as_text()

    models = [Whole(), convert_model(Whole(), "data")]
    assert [is_synchronized(model) for model in models[::order]] == [False, True][::order]


def test_unnamed_layers_keep_their_variables():
    a, b = (
        jax.eval_shape(Network(kind).init, jax.random.key(0), X)
        for kind in (SyncBatchNorm, nn.BatchNorm)
    )
    assert a == b


@pytest.mark.parametrize(("model", "method"), [(Network(), None), (Outer(), Outer.features)])
def test_a_converted_model_equals_the_model_on_the_whole_batch(model, method):
    variables = jax.jit(functools.partial(model.init, method=method))(jax.random.key(0), X)

    def run(model):
        return functools.partial(model.apply, variables, method=method, mutable="batch_stats")

    converted = convert_model(model, "data")
    expected = jax.jit(run(model))(X)
    found = jax.jit(mapped(run(converted), 4, P("data"), (P("data"), P())))(X)
    assert isinstance(converted, type(model))
    assert_trees_close(found, expected, 1e-5)
    local = jax.jit(mapped(lambda x: run(model)(x)[0], 4, P("data"), P("data")))(X)
    assert relative_error(local, expected[0]) > 0.01


@pytest.mark.oracle
def test_it_matches_pytorch_given_its_conventions():
    import torch

    theirs = torch.nn.BatchNorm1d(5)
    arrays = [*VARIABLES["params"].values(), *VARIABLES["batch_stats"].values()]
    names = "weight", "bias", "running_mean", "running_var"
    theirs.load_state_dict(dict(zip(names, map(torch.tensor, arrays), strict=True)), strict=False)
    x = torch.tensor(X, requires_grad=True)
    y = theirs(x.transpose(1, 2)).transpose(1, 2)
    (torch.tensor(WEIGHTS) * y.sin()).sum().backward()
    expected = dict(
        y=y.detach(),
        stats=dict(mean=theirs.running_mean, var=theirs.running_var),
        d_params=dict(scale=theirs.weight.grad, bias=theirs.bias.grad),
        d_x=x.grad,
    )
    apply = applier(SYNC.clone(unbiased_running_var=True))
    found = results(mapped(apply, 3, (P(), P("data")), (P("data"), P())))
    assert_same(found, jax.tree.map(np.asarray, expected))
