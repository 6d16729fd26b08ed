"""The predicted time, against cases that are worked out by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import TOY, read_metrics

from jaxmem import train
from jaxmem.config import load_config
from jaxmem.planner import Row, cards, costs, plan_function
from jaxmem.planner.compiled import hlo
from jaxmem.planner.planning import Planner
from jaxmem.planner.report import table
from jaxmem.planner.targets import Target
from jaxmem.planner.timing import constants, rates, schedule
from jaxmem.planner.timing.kernels import Attention, Matmul, kernel

pytestmark = pytest.mark.usefixtures("default_generator")

CARD = cards.Card(  # Without a chip, a kernel's arithmetic and its traffic add up.
    *("round", "round", "cpu", 2**30),
    flops={"bfloat16": 5e11, "float16": 5e11, "float32": 2.5e11},
    bandwidth=5e10 / constants.PLAIN_MEMORY_SHARE,
    link_bandwidth=5e9 / constants.HOST_SHARE,
    network_bandwidth=5e8 / constants.NETWORK_SHARE,
    host_bandwidth=1e9 / constants.HOST_SHARE,
    devices_per_host=4,
)
LAUNCH = constants.PLAIN_LAUNCH_SECONDS
HOP, FAR_HOP = constants.PLAIN_HOP_SECONDS, constants.NETWORK_HOP_SECONDS
X = "bf16[1000,1000]{1,0}"  # 2 MB.
PASS = 4e6 / 5e10  # To read one such array and write another.
MATMUL = 2e9 / 5e11 + PASS
DOT = f"{X} dot(%x, %x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"


def module(*lines, before="", devices=8):
    body = "\n  ".join([f"%x = {X} parameter(0)", *lines[:-1], f"ROOT {lines[-1]}"])
    header = f"HloModule m, num_partitions={devices}"
    return hlo.Module(f"{header}\n{before}\nENTRY %main (x: {X}) -> {X} {{\n  {body}\n}}")


def parts(*lines, **options):
    tally = schedule.play(module(*lines, **options), CARD)
    return pytest.approx({part: tally[part] for part in schedule.TIME_PARTS if tally[part]})


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "line",
    [
        DOT,
        f"{X} fusion(%x), kind=kCustom, calls=%triton",
        f'({X}, s8[4194304]{{0}}) custom-call(%x, %x), custom_call_target="__cublas$lt$matmul", '
        'backend_config={"dot_dimension_numbers":{"lhs_contracting_dimensions":["1"]}}',
    ],
)
def test_a_matmul_in_each_of_its_forms(line):
    triton = f"%triton (x: {X}) -> {X} {{\n  %x = {X} parameter(0)\n  ROOT %y = {DOT}\n}}"
    assert parts(f"%y = {line}", before=triton) == {"matmuls": MATMUL, "launches": LAUNCH}


def test_the_shape_of_a_batched_matmul():
    found = module(
        "%a = bf16[5,7,11] parameter(1)",
        "%b = bf16[5,13,7] parameter(2)",
        "%y = f32[5,11,13] dot(%a, %b), lhs_batch_dims={0}, lhs_contracting_dims={1}",
    )
    assert kernel(found.entry, "y").shape == Matmul(batch=5, rows=11, columns=13, depth=7)


@pytest.mark.parametrize(
    "call",
    [
        f'"jaxmem_stand_in", backend_config={{flops = {10 * 6 * 10 * 20 * 8} : i64}}',
        '"__cudnn$fmhaSoftmaxBackward", backend_config={"intermediate_tensor_shape":'
        '{"element_type":"BF16","dimensions":["2","3","10","20"]}}',
    ],
)
def test_the_shape_of_fused_attention_and_of_its_stand_in(call):
    found = module(
        "%q = bf16[2,10,3,8] parameter(1)",
        "%k = bf16[2,20,3,8] parameter(2)",
        f"%y = (bf16[2,10,3,8], u8[0]) custom-call(%q, %k), custom_call_target={call}",
    )
    assert kernel(found.entry, "y").shape == Attention(6, queries=10, keys=20, width=8, matmuls=5)


def test_an_elementwise_kernel_reads_each_operand_once():
    assert parts(f"%y = {X} add(%x, %x)") == {"memory_bound": PASS, "launches": LAUNCH}


@pytest.mark.parametrize("kind", [f"{X} fusion", f"(({X}, {X}), {X}, u32[]) fusion-start"])
def test_a_fusion_reads_only_its_slice_and_writes_only_its_update(kind):
    fused = f"""%f (a: {X}) -> {X} {{
  %a = {X} parameter(0)
  %b = {X} parameter(1)
  %row = bf16[10,1000]{{1,0}} slice(%a), slice={{[0:10], [0:1000]}}
  %i = s32[] constant(0)
  ROOT %new = {X} dynamic-update-slice(%b, %row, %i, %i)
}}"""
    found = module(f"%z = {X} parameter(1)", f"%y = {kind}(%x, %z), calls=%f", before=fused)
    assert kernel(found.entry, "y").moved == 2 * 10 * 1000 * 2


def test_a_fusion_converts_only_what_it_slices():
    fused = f"""%f (a: {X}) -> f32[10,1000] {{
  %a = {X} parameter(0)
  %wide = f32[1000,1000]{{1,0}} convert(%a)
  ROOT %rows = f32[10,1000]{{1,0}} slice(%wide), slice={{[0:10], [0:1000]}}
}}"""
    found = module("%y = f32[10,1000]{1,0} fusion(%x), calls=%f", before=fused)
    assert kernel(found.entry, "y").moved == 10 * 1000 * (2 + 4)


@pytest.mark.parametrize(
    ("target", "operands", "result"),
    [
        ("Forward", "%i, %w", "o"),
        ("BackwardInput", "%o, %w", "i"),
        ("BackwardFilter", "%i, %o", "w"),
    ],
)
def test_a_convolution_and_each_of_its_gradients(target, operands, result):
    shapes = {"i": "bf16[2,17,17,4]", "w": "bf16[16,3,3,4]", "o": "bf16[2,8,8,16]"}
    found = module(
        *(f"%{name} = {shape} parameter(1)" for name, shape in shapes.items()),
        f"%y = ({shapes[result]}, u8[0]) custom-call({operands}), window={{size=3x3 stride=2x2}}, "
        f'dim_labels=b01f_o01i->b01f, custom_call_target="__cudnn$conv{target}"',
    )
    assert kernel(found.entry, "y").flops == 2 * (2 * 8 * 8 * 16) * (3 * 3 * 4)


def test_a_loop_costs_its_body_at_each_turn():
    loop = f"""%test (x: {X}) -> pred[] {{
  ROOT %yes = pred[] constant(true)
}}
%body (x: {X}) -> {X} {{
  %x = {X} parameter(0)
  ROOT %y = {DOT}
}}"""
    line = f"%y = {X} while(%x), condition=%test, body=%body, backend_config="
    line += '{"known_trip_count":{"n":"12"}}'
    assert parts(line, before=loop) == {"matmuls": 12 * MATMUL, "launches": 12 * LAUNCH}


RINGS = {  # The link gives 5e9 bytes a second, and each device's network port 5e8.
    "in a host": ("all-reduce", "replica_groups=[2,4]<=[8]", 3e6 / 5e9 + 6 * HOP),
    "over two hosts, through four ports": (
        *("all-reduce", "replica_groups={}"),
        3.5e6 / (4 * 5e8) + 6 * HOP + 2 * FAR_HOP,
    ),
    **{
        f"one device of each host, as {groups}": (
            *("all-gather", f"replica_groups={groups}"),
            2e6 / 5e8 + FAR_HOP,
        )
        for groups in ("{{0,4},{1,5},{2,6},{3,7}}", "[4,2]<=[2,4]T(1,0)", "mesh['a'=2,'b'=4] {'a'}")
    },
    "a near permute": ("collective-permute", "source_target_pairs={{0,1},{4,5}}", 2e6 / 5e9 + HOP),
    "a far one": ("collective-permute", "source_target_pairs={{0,1},{3,4}}", 2e6 / 5e8 + FAR_HOP),
}


@pytest.mark.parametrize("name", RINGS)
def test_collectives_within_and_between_hosts(name):
    kind, groups, seconds = RINGS[name]
    assert parts(f"%y = {X} {kind}(%x), {groups}") == {"communication": LAUNCH + seconds}


@pytest.mark.parametrize(("sync", "hidden"), [("false", PASS + LAUNCH), ("true", 0)])
def test_work_between_start_and_done_hides_a_collective(sync, hidden):
    start = f"%s = {X} all-reduce-start(%x), replica_groups=[2,4]<=[8], backend_config="
    lines = start + f'{{"is_sync":{sync}}}', f"%n = {X} negate(%x)", f"%y = {X} all-reduce-done(%s)"
    left = LAUNCH + RINGS["in a host"][2] - hidden
    assert parts(*lines) == {"memory_bound": PASS, "launches": LAUNCH, "communication": left}


def test_a_hidden_collective_still_takes_cores_from_the_kernels_beside_it():
    start = f"%s = {X} all-reduce-start(%x), replica_groups={{}}"
    matmuls = [f"%m{index} = {DOT}" for index in range(20)]
    card = cards.load("h100")
    tally = schedule.play(module(start, *matmuls, f"%y = {X} all-reduce-done(%s)"), card)
    alone = rates.collective_seconds(card, "all-reduce", 2e6, 8)
    assert tally["communication"] == pytest.approx(alone * 24 / 132)


@pytest.mark.parametrize(("ahead", "waited"), [(False, 3.0), (True, 2.0)])
def test_a_batch_that_is_sent_ahead_travels_during_the_step_before(ahead, waited):
    tally = schedule.play(module(f"%y = {X} bitcast(%x)"), CARD)
    tally["matmuls"] = 1.0
    schedule.feed(tally, CARD, 3 * 10**9, ahead=ahead)
    assert tally["host_transfer"] == pytest.approx(waited)


@pytest.mark.parametrize("target", ["cpu:1", pytest.param("h100:1", marks=pytest.mark.compiler)])
def test_a_compiled_programs_kernels_hold_all_its_flops(target):
    def loss(weights, filters, x):
        x = lax.conv_general_dilated(x, filters, (1, 1), "VALID").reshape(-1, 64)
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0].sum()

    mesh = jax.sharding.SingleDeviceSharding(Target(target[:-2], 1).devices()[0])
    shapes = (3, 64, 64), (16, 8, 3, 3), (4, 8, 10, 10)
    args = [jax.ShapeDtypeStruct(shape, "float32", sharding=mesh) for shape in shapes]
    text = jax.jit(jax.grad(loss, (0, 1))).lower(*args).compile().as_text()
    convolution, matmul = 2 * (4 * 16 * 8 * 8) * (8 * 3 * 3), 2 * 64**3
    assert schedule.play(hlo.Module(text), CARD)["float32"] == 2 * convolution + 9 * matmul


@pytest.mark.compiler
def test_what_is_offloaded_is_charged_to_the_hosts_link_and_memory():
    def f(x):
        return jax.device_put(x + 1, jax.memory.Space.Host)

    row = plan_function(f, jax.ShapeDtypeStruct((2**24,), "float32"), target="h100:1")
    travel = rates.transfer_seconds(cards.load("h100"), 2**26)
    assert row.time_parts["host_transfer"] == pytest.approx(travel, rel=0.02)
    assert row.host_bytes == 2**26


def test_a_loop_of_unknown_length_is_timed_for_one_turn_and_says_so():
    row = plan_function(lambda x: lax.while_loop(lambda x: x[0] < 9, jnp.exp, x), np.ones(999))
    assert row.step_seconds > 0
    assert "one turn" in row.notes[0]


def test_a_tpus_row_says_that_it_has_no_time():
    traced, row = jax.jit(jnp.exp).trace(1.0), Row("tpu-v5e", 1)
    costs.add_to(row, traced, traced.lower().compile(), cards.load("tpu-v5e"))
    assert (row.step_seconds, row.collective_count) == (None, 0)
    assert row.notes == ["Time is not predicted for TPUs, only for GPUs and CPUs."]


def toy(**overrides):
    config = load_config(TOY, {"input.batch_size": 64} | overrides)
    return Planner().step(config, Target("cpu", 1))


def test_tiny_microbatches_are_far_slower():
    assert toy(**{"memory.microbatch": 2}).step_seconds > 4 * toy().step_seconds


def test_mfu_leaves_out_recomputation():
    def planned(wrap):
        def loss(weights, x):
            return lax.map(wrap(lambda x: lax.scan(wrap(layer), x, weights)[0]), x).sum()

        return plan_function(jax.value_and_grad(loss), np.ones((3, 32, 32)), np.ones((2, 8, 32)))

    def layer(x, w):
        return jnp.tanh(x @ w), None

    model = 3 * 3 * 2 * 16 * 32 * 32
    peak = Target("local", 0).card.flops["float32"]
    for wrap, flops in (lambda f: f, model), (jax.checkpoint, model * 5 // 3):
        row = planned(wrap)
        assert row.flops == flops
        assert row.mfu * row.step_seconds * peak == pytest.approx(model)


def test_the_measured_step_stands_beside_the_predicted_one():
    row = Row("h100", 1, step_seconds=0.25, measured_step_seconds=0.3)
    assert table.times([row]) == (
        ["target", "step", "measured step"],
        [["h100:1", "250 ms", "300 ms"]],
    )


@pytest.mark.parametrize("broken", [False, True])
def test_training_logs_the_prediction_and_can_do_without(broken, tmp_path, monkeypatch):
    if broken:
        monkeypatch.setattr(schedule, "play", lambda *_: 1 / 0)
    assert train.main([f"--config={TOY}", f"--workdir={tmp_path / 'run'}"]) == 0
    last = read_metrics(tmp_path / "run")[-1]
    assert last["img/sec/core"] > 0
    assert ("img/sec/core_predicted" in last) != broken
