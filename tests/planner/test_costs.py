import functools

import jax
import jax.numpy as jnp
import pytest
from compilers import H100, V5E
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxmem.losses import sigmoid_loss, softmax_loss
from jaxmem.planner import Row, cards, costs, target_mesh
from jaxmem.planner.compiled import hlo, traffic
from jaxmem.planner.traced.arithmetic import flops

RING = [(i, (i + 1) % 8) for i in range(8)]
MATMUL = 2 * 8 * 8 * 8
TARGETS = ["cpu:8", H100, V5E]


def trace(f, *shapes):
    return jax.jit(f).trace(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))


def trace_mapped(f, target, *shapes, dtype=jnp.float32):
    """Traces `f` for arguments that have these shapes on each device."""
    mesh = target_mesh(target)
    split = NamedSharding(mesh, P("data"))
    args = [jax.ShapeDtypeStruct((mesh.size * n, *s), dtype, sharding=split) for n, *s in shapes]
    mapped = jax.shard_map(f, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)
    return jax.jit(mapped).trace(*args)


def counted(text):
    return traffic.collectives(hlo.Module(text))


def collectives(traced):
    return counted(traced.lower().compile().as_text())


def priced(traced):
    row = Row("any", 8)
    costs.add_to(row, traced, traced.lower().compile(), cards.load("h100"))
    return row


def repeat(f, x, length):
    return lax.scan(lambda x, _: (f(x), None), x, length=length)[0]


def square(x):
    return jnp.tanh(x @ x)


def gradient(f):
    return jax.value_and_grad(lambda x: f(x).sum())


@jax.custom_vjp
def one_matmul_back(x):
    return x @ x


one_matmul_back.defvjp(lambda x: (x @ x, x), lambda x, g: (g @ x,))

PROGRAMS = {
    "batched": (lambda x: jnp.einsum("bij,bjk->bik", *[jnp.stack([x] * 3)] * 2), 3),
    "nested loops": (lambda x: lax.fori_loop(2, 7, lambda _, x: repeat(square, x, 3), x), 15),
    "gradient": (gradient(square), 3),
    "remat": (gradient(jax.checkpoint(square)), 4),
    "remat in a loop": (gradient(lambda x: repeat(jax.checkpoint(square), x, 5)), 20),
    "custom_vjp, forward": (one_matmul_back, 1),
    "custom_vjp": (gradient(one_matmul_back), 2),
    "cond": (lambda x: lax.cond(x[0, 0] > 0, square, lambda x: square(square(x)), x), 2),
    "platforms": (lambda x: lax.platform_dependent(x, cpu=square, default=square), 1),
    "dead": (lambda x: (square(x), square(x + 1))[0], 1),
    "dead in a loop": (lambda x: lax.scan(lambda x, _: (square(x), x @ x), x, length=4)[0], 4),
    "while without matmuls": (lambda x: lax.while_loop(jnp.any, lambda x: x / 2, square(x)), 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_matmuls_are_counted_as_often_as_they_run(name):
    f, matmuls = PROGRAMS[name]
    assert flops(trace(f, (8, 8))) == matmuls * MATMUL


@pytest.mark.parametrize(
    ("options", "products_along_a_side"),
    [
        (dict(), 6 * 3),
        (dict(padding="SAME"), 8 * 3 - 2),
        (dict(window_strides=(2, 2)), 3 * 3),
        (dict(rhs_dilation=(2, 2)), 4 * 3),
        (dict(lhs_dilation=(2, 2), padding=[(2, 2)] * 2), 8 * 3),
        (dict(feature_group_count=2), 6 * 3),
        (dict(feature_group_count=4, window_strides=(2, 2), padding="SAME"), 4 * 3 - 1),
    ],
)
def test_a_convolution_and_each_of_its_gradients_cost_the_same(options, products_along_a_side):
    options = dict(window_strides=(1, 1), padding="VALID") | options
    convolve = functools.partial(
        lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"), **options
    )
    inputs = 4 // options.get("feature_group_count", 1)
    shapes = (5, 8, 8, 4), (3, 3, inputs, 12)
    expected = 2 * 5 * inputs * 12 * products_along_a_side**2
    gradients = [jax.grad(lambda *args: convolve(*args).sum(), i) for i in (0, 1)]
    assert [flops(trace(f, *shapes)) for f in (convolve, *gradients)] == [expected] * 3


def loss_gradient(kind, **options):
    loss = functools.partial(sigmoid_loss, bias=-10.0) if kind == "sigmoid" else softmax_loss
    return jax.grad(lambda x, y: loss(x, y, 10.0, axis_name="data", **options), (0, 1))


@pytest.mark.parametrize(
    ("kind", "collective", "backward", "matmuls"),
    [
        ("sigmoid", "ppermute", "fused", 3),
        ("sigmoid", "psum", "fused", 3),
        ("sigmoid", "all_gather", "autodiff", 3),
        ("softmax", "ppermute", "fused", 4),
        ("softmax", "all_gather", "autodiff", 6),
    ],
)
def test_matmuls_of_the_losses(kind, collective, backward, matmuls):
    f = loss_gradient(kind, collective=collective, backward=backward, tile=8)
    traced = trace_mapped(f, "cpu:8", (16, 4), (16, 4))
    assert flops(traced) == matmuls * 2 * 16 * (8 * 16) * 4


BLOCK = 64 * 128 * 4
COLLECTIVES = {
    "permute": (lambda x: lax.ppermute(x, "data", RING), BLOCK),
    "all-reduce": (lambda x: lax.psum(x, "data"), 2 * BLOCK * 7 // 8),
    "all-gather": (lambda x: lax.all_gather(x, "data", tiled=True), 7 * BLOCK),
    "reduce-scatter": (lambda x: lax.psum_scatter(x, "data", tiled=True), BLOCK * 7 // 8),
    "all-to-all": (lambda x: lax.all_to_all(x, "data", 0, 0, tiled=True), BLOCK * 7 // 8),
    "pairs": (
        lambda x: lax.psum(x, "data", axis_index_groups=[[0, 1], [2, 3], [4, 5], [6, 7]]),
        BLOCK,
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_bytes_are_those_that_a_ring_sends(name, target):
    f, sent = COLLECTIVES[name]
    # 64 blocks, because a TPU scatters a small array by an all-reduce.
    assert collectives(trace_mapped(f, target, (1024, 512))) == (1, 64 * sent)


@pytest.mark.parametrize("target", TARGETS)
def test_collectives_in_nested_loops_and_branches(target):
    def total(x):
        return jnp.sin(lax.psum(x, "data"))

    def hop(_, x):
        return repeat(total, lax.ppermute(x, "data", RING), 3)

    def f(x):
        x = lax.fori_loop(2, 7, hop, x)
        return lax.cond(x[0, 0] > 0, total, lambda x: total(total(x)), x)

    expected = 5 + 17, 5 * BLOCK + 17 * 2 * BLOCK * 7 // 8
    assert collectives(trace_mapped(f, target, (64, 128))) == expected


@pytest.mark.parametrize("target", TARGETS)
def test_combined_collectives_count_once_with_all_their_bytes(target):
    traced = trace_mapped(lambda *xs: lax.psum(xs, "data"), target, (64, 128), (128, 128))
    assert collectives(traced) == (1, 2 * 3 * BLOCK * 7 // 8)


@pytest.mark.parametrize("target", TARGETS)
def test_the_ring_loss_sends_a_block_and_its_gradient_at_each_hop(target):
    traced = trace_mapped(loss_gradient("sigmoid", tile=32), target, (64, 128), (64, 128))
    _, sent = collectives(traced)
    block = BLOCK // 2 if "tpu" in target else BLOCK  # A TPU's matmul needs only bfloat16.
    assert sent - 8 * (block + BLOCK) in (0, 7)  # A scalar's all-reduce, unless it is folded away.


@pytest.mark.tpu
def test_a_gather_that_a_tpu_spreads_over_fusions_counts_once():
    def f(x, a, b):
        def layer(x, weights):
            for w in weights:
                x = jnp.tanh(x @ lax.all_gather(w, "data", tiled=True))
            return x, None

        return lax.scan(layer, x, (a, b))[0]

    shapes = (2048, 1024), (5, 128, 1024), (5, 128, 1024)
    compiled = trace_mapped(f, "tpu-v5e:8", *shapes, dtype=jnp.bfloat16).lower().compile()
    assert "AsyncCollectiveStart" in compiled.as_text()
    assert counted(compiled.as_text()) == (10, 10 * 7 * 128 * 1024 * 2)


@pytest.mark.tpu
def test_a_tpus_fused_all_reduce_and_slice_costs_a_reduce_scatter():
    scatter = COLLECTIVES["reduce-scatter"][0]
    compiled = trace_mapped(scatter, "tpu-v5e:32", (3200, 768)).lower().compile()
    assert "calls=%all-reduce-scatter" in compiled.as_text()
    # The compiler pads the rows, and shifts the result into place with permutes.
    assert counted(compiled.as_text())[1] == pytest.approx(3200 * 768 * 4, rel=0.1)


@pytest.mark.parametrize("target", TARGETS)
def test_a_loop_of_unknown_length_gets_notes_and_no_figures(target):
    def f(x):
        return lax.while_loop(lambda x: x[0, 0] < 9, lambda x: lax.psum(x @ x, "data"), x)

    row = priced(trace_mapped(f, target, (8, 8)))
    assert (row.flops, row.collective_count, row.collective_bytes) == (None, None, None)
    assert [note.split()[0] for note in row.notes] == ["FLOPs", "Collectives"]


@pytest.mark.parametrize("target", TARGETS)
def test_what_the_partitioner_inserts_is_counted(target):
    mesh = Mesh(target_mesh(target).devices.reshape(2, 4), ("a", "b"))
    x = jax.ShapeDtypeStruct((2, 64, 128), jnp.float32, sharding=NamedSharding(mesh, P("a", "b")))
    f = jax.jit(lambda x: x.mT @ x, out_shardings=NamedSharding(mesh, P("a")))
    row = priced(f.trace(x))
    assert (row.collective_count, row.collective_bytes) == (1, 2 * 128 * 128 * 4 * 3 // 4)
    assert row.flops == 2 * 128 * 16 * 128
    assert "split evenly" in row.notes[0]


def test_replicated_work_is_not_divided():
    whole = NamedSharding(target_mesh("cpu:8"), P())
    row = priced(jax.jit(square).trace(jax.ShapeDtypeStruct((8, 8), jnp.float32, sharding=whole)))
    assert (row.flops, row.collective_count, row.collective_bytes, row.notes) == (MATMUL, 0, 0, [])


def test_a_refused_program_still_has_flops():
    row = Row("cpu", 8)
    costs.add_to(row, trace_mapped(square, "cpu:8", (8, 8)), None, cards.load("h100"))
    assert (row.flops, row.collective_count, row.notes) == (MATMUL, None, [])


@pytest.mark.parametrize(
    ("groups", "size"),
    [("{}", 8), ("[2,4]<=[8]", 4), ("mesh['x'=2,'y'=4] {'y'}", 4), ("mesh['x'=8] {'x':(1)2}", 2)],
)
def test_an_async_wrapper_counts_once_whatever_the_spelling_of_its_groups(groups, size):
    text = f"""HloModule m, num_partitions=8
%wrapped (p: bf16[4]) -> bf16[{4 * size}] {{
  %p = bf16[4]{{0}} parameter(0)
  ROOT %g = bf16[{4 * size}]{{0}} all-gather(%p), replica_groups={groups}, dimensions={{0}}
}}
ENTRY %main (x: bf16[4]) -> bf16[{4 * size}] {{
  %x = bf16[4]{{0}} parameter(0)
  %start = ((bf16[4]{{0}}), bf16[{4 * size}]{{0}}) async-start(%x), calls=%wrapped
  ROOT %done = bf16[{4 * size}]{{0}} async-done(%start), calls=%wrapped
}}"""
    assert counted(text) == (1, 8 * (size - 1))


def test_a_counter_that_is_kept_in_fusions_is_run():
    text = """HloModule pipelined
%below (x: s32[]) -> pred[] {
  %x = s32[] parameter(0)
  %end = s32[] constant(7)
  ROOT %less = pred[] compare(%x, %end), direction=LT
}
%next (y: s32[]) -> s32[] {
  %y = s32[] parameter(0)
  %two = s32[] constant(2)
  ROOT %sum = s32[] add(%y, %two)
}
%test (state: (s32[])) -> pred[] {
  %state = (s32[]) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  ROOT %again = pred[] fusion(%i), kind=kLoop, calls=%below
}
%body (state: (s32[])) -> (s32[]) {
  %state = (s32[]) parameter(0)
  %i = s32[] get-tuple-element(%state), index=0
  %j = s32[] fusion(%i), kind=kLoop, calls=%next
  ROOT %new = (s32[]) tuple(%j)
}
ENTRY %main (start: (s32[])) -> (s32[]) {
  %start = (s32[]) parameter(0)
  ROOT %loop = (s32[]) while(%start), condition=%test, body=%body
}"""
    module = hlo.Module(text)
    assert module.trips(module.entry.instructions["loop"], {0: 1})[0] == len(range(1, 7, 2))
