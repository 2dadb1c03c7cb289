"""Plans built by hand, for testing what stores and renders them without tracing a model."""

from dataclasses import replace

from fxshard.core.encoding import Encoding
from fxshard.core.keeping import Keeping
from fxshard.core.plan import (
    Advice,
    Alternative,
    Crossing,
    Finding,
    Generation,
    Memory,
    ModelInfo,
    Placement,
    Plan,
    Rank,
    Stage,
)
from fxshard.options import parse_options

GIB = 2**30


def sample_plan(tp=2, pp=2, dp=1, microbatches=4, name="acme/decoder-7b", layers=10, **options):
    """A decoder with `layers` layers on each stage and a tied table."""
    request = parse_options(**{"gpus": tp * pp * dp, "gpu": "v100-32gb", "mode": "train", **options})
    train, generate = (request.workload.mode == mode for mode in ("train", "generate"))
    ranks = []
    for rank, limit in enumerate(request.cluster.limits_bytes):
        stage = rank // tp % pp
        weights = 4 * GIB + (rank % tp == 0) * GIB // 2
        activations = 6 * GIB * (pp - stage) // pp
        memory = Memory(
            weights, train * weights, train * 2 * weights, activations, generate * 8 * GIB, 2 * GIB
        )
        ranks.append(Rank(rank, stage, limit, GIB // 4, memory))
    shares = tuple(((101 * t // tp, 101 * (t + 1) // tp),) for t in range(tp))
    plan = Plan(
        model=ModelInfo(name, "DecoderForCausalLM", 6_738_415_616, 6_738_415_616, ("float16",), "0f3a", True),
        request=request,
        tp=tp,
        pp=pp,
        dp=dp,
        microbatches=microbatches,
        zero=0,
        recomputed=(0, 1) if train else (),
        step_seconds=0.75,
        ranks=tuple(ranks),
        stages=tuple(_stage(stage, pp, layers, train) for stage in range(pp)),
        weights={
            "model.embed.weight": Placement((101, 64), (0, pp - 1), (0, layers * pp - 1), 0, shares),
            "model.norm.weight": Placement((64,), (pp - 1,), (layers * pp - 1,)),
        },
        findings=(Finding("uneven-heads", "7 heads on 2 GPUs are shared as 4 and 3, which costs 14% more."),),
        alternatives=(
            Alternative("runner-up", tp * pp, 1, dp, 1, 0.72, 9 * GIB, 22 * GIB, True, "sends 9 times more"),
            Alternative("even-split", 1, tp * pp, dp, 1, 2.4, GIB // 8, 35 * GIB, False, "GPU 0 overflows"),
        ),
        generation=Generation(0.21, 812.4, 4096) if generate else None,
    )
    advice = (Advice("the fewest GPUs", "--gpus 14"), Advice("a smaller optimizer", "--optimizer adafactor"))
    return plan if plan.fits else replace(plan, advice=advice)


def kept_plan(**options):
    """A plan on two replicas whose table is quantised and offloaded, and whose norm has ZeRO-3."""
    plan = sample_plan(
        dp=2, **{"zero": 3, "offload": "auto", "host_memory": "64GiB", "quantize": "nf4"} | options
    )
    keepings = (
        Keeping(on_host=True, resident=False, encoding=Encoding("nf4", (64,))),
        Keeping(divided=True, resident=False, first_replica=1),
    )
    return replace(
        plan,
        zero=3,
        weights={name: replace(x, keeping=kept) for (name, x), kept in zip(plan.weights.items(), keepings)},
        ranks=tuple(replace(rank, host_bytes=3 * GIB, copied_bytes=6 * GIB) for rank in plan.ranks),
        offloaded=(0, 1, 2),
        offload_seconds=0.5,
    )


def _stage(stage, pp, layers, train):
    first, last = stage == 0, stage == pp - 1
    held = [f"model.layers.{n}" for n in range(stage * layers, (stage + 1) * layers)]
    modules = ["model.embed"] * first + held + ["model.norm", "lm_head"] * last
    sends = () if last else (Crossing(held[-1], (2, 512, 4096), 8 * 2**20),)
    return Stage(tuple(modules), 0.05, 0.1 * train, layers, 2 * (first and train), sends)
