"""The command line. Whatever needs torch is imported inside a command, after its options are checked."""

import atexit
import gc
import inspect
import io
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fxshard import __version__
from fxshard.core import plan_format
from fxshard.core.errors import DoesNotFit, FxshardError
from fxshard.core.gpu_counts import is_several
from fxshard.core.plan import Plan
from fxshard.core.textfile import as_path, read_text, write_text
from fxshard.core.words import counted
from fxshard.cost_model.hardware.profiles import gpu_names
from fxshard.doctor.results import DEFAULT_TIMEOUT_S, Settings, has_failed
from fxshard.options import check_options
from fxshard.sweep_options import check_sweep_options
from fxshard.visualize import summary
from fxshard.visualize.names import printable
from fxshard.visualize.progress import print_labelled, progress
from fxshard.visualize.terminal import Report

FAILED, BAD_INPUT, CRASHED = 1, 2, 3  # the exit statuses

_LAYOUT = "Layout (what is not pinned is searched)"
# Help panel -> option -> (metavar, help). All are read as text, and check_options judges them.
_OPTIONS = {
    "Hardware": {
        "gpus": (
            "N",
            "How many GPUs. `plan` also compares several, such as 2-16 or 4,8,10. Default: the world size "
            "under torchrun, else those present.",
        ),
        "gpu": ("NAME", f"{', '.join(gpu_names())}, or a TOML file. Default: those present, else a100-80gb."),
        "memory": ("SIZE", "The limit per GPU, such as 16GiB, or one for each: 24GiB,2x8GiB."),
        "host_memory": (
            "SIZE",
            "The most that one node may offload. Default: this machine's if the GPUs are its own, else none.",
        ),
        "gpus_per_node": ("N", "Where the slower link begins. Default 8."),
        "headroom": ("SHARE", "The share of each GPU's memory to leave free. Default 0.05."),
        "executor": ("NAME", "What the plan is priced for: torchrun (default) or one-process."),
    },
    "Workload": {
        "mode": ("MODE", "infer (default), train or generate."),
        "loop": ("LOOP", "train_step (default), or backward for Trainer and ordinary loops."),
        "batch": ("N", "The largest global batch. Default 8."),
        "seq": ("N", "The largest length. Default 512, or the model's limit if lower."),
        "images": ("N", "Images in each row, for a model that takes them. Default 1."),
        "image_size": ("N", "Their side in pixels. Default: the config's, else 448."),
        "new_tokens": ("N", "Tokens to generate. Default 128."),
        "beams": ("N", "Beams to generate with. Default 1."),
        "dtype": ("DTYPE", "float32, float16, bfloat16 or float64. Default: the model's own."),
        "autocast": ("DTYPE", "Mixed precision: compute in float16 or bfloat16."),
        "optimizer": ("NAME", "adamw (default), sgd or adafactor."),
        "task": (
            "TASK",
            "causal-lm, masked-lm, seq2seq, classify, ctc, image, ... Default: from the config.",
        ),
    },
    "Loading": {
        "lora": ("RANK", "Add LoRA adapters of this rank, and train only them. Or a PEFT config as JSON."),
        "lora_targets": (
            "NAMES",
            "The modules that get adapters, such as q_proj,v_proj. Default: all-linear.",
        ),
        "quantize": (
            "nf4|int8",
            "Store linear and expert weights in 4 or 8 bits, frozen. This changes the numbers.",
        ),
        "revision": ("NAME", "A branch, a tag or a commit on the hub."),
        "subfolder": ("DIR", "The model's folder within the repository."),
        "variant": ("NAME", "Read the weights from model.NAME.safetensors."),
        "token": ("TOKEN", "For a private or gated model. Default: HF_TOKEN, or that of `hf auth login`."),
        "cache_dir": ("DIR", "Where downloads are kept."),
        "attn_implementation": ("NAME", "sdpa or eager. Default: the model's own."),
        "num_labels": ("N", "The classes of the task's head."),
    },
    _LAYOUT: {
        "tp": ("N", "GPUs that share each weight, or a number for each stage: 4,4,2."),
        "pp": ("N", "Pipeline stages."),
        "dp": ("N", "Replicas that divide the batch."),
        "cp": ("N", "Replicas that divide the sequence. Default: 1 if tp, pp or dp is pinned."),
        "idle": ("N", "GPUs that stay unused. Default: 0 if tp, pp or dp is pinned."),
        "microbatches": ("N", "Microbatches of each replica."),
        "schedule": ("ORDER", "The order of train_step's passes: 1f1b, interleaved or zero-bubble."),
        "recompute": ("WHAT", "Activations made again in the backward pass: none or full."),
        "zero": (
            "0|1|2|3",
            "Replicas divide the optimizer's state (1), the gradients too (2), or the weights as well (3).",
        ),
        "offload": (
            "WHAT",
            "Optimizer state, weights and saved activations in host memory: none (default); auto, as "
            "little as fits; or full.",
        ),
        "objective": ("GOAL", "comm (default): the fewest bytes sent; time; or memory."),
        "slack": ("SHARE", "How much slower than the fastest a comm plan may be. Default 0.1."),
    },
}

# The values of the flags above, as typer passes them to a command's `**options`.
Flag = str | bool | None

Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A hub name, a folder or a config.json, of a model or an adapter."),
]
PlanFile = Annotated[Path | None, typer.Option("--plan", metavar="FILE", help="Use a saved plan.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show what torch and transformers print, too.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _with_plan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spell out the command's `**options`, since typer reads flags from the signature."""
    trust = typer.Option("--trust-remote-code", help="Run the Python code that comes with the model.")
    masters = typer.Option(
        "--master-weights/--no-master-weights",
        help="Keep float32 weights behind half-precision ones. Default: on for float16 with AdamW.",
        rich_help_panel="Workload",
        show_default=False,
    )
    padded = typer.Option(
        "--padded/--no-padded",
        help="Budget for rows with padding, which need a mask of length by length. Default: on.",
        rich_help_panel="Workload",
        show_default=False,
    )
    experts = typer.Option(
        "--expert-parallel/--no-expert-parallel",
        help="Replicas divide the experts, and an all-to-all sends each token to its own.",
        rich_help_panel=_LAYOUT,
        show_default=False,
    )
    compiles = typer.Option(
        "--torch-compile/--no-torch-compile",
        help="Run each rank's graph under torch.compile. Default: off.",
        rich_help_panel="Workload",
        show_default=False,
    )
    positions = typer.Option(
        "--sequence-parallel/--no-sequence-parallel",
        help="A tensor group divides the activations between its blocks by position.",
        rich_help_panel=_LAYOUT,
        show_default=False,
    )
    flags: dict[str, object] = {
        "torch_compile": Annotated[bool | None, compiles],
        "trust_remote_code": Annotated[bool | None, trust],
        "master_weights": Annotated[bool | None, masters],
        "padded": Annotated[bool | None, padded],
        "expert_parallel": Annotated[bool | None, experts],
        "sequence_parallel": Annotated[bool | None, positions],
    }
    for panel, options in _OPTIONS.items():
        for name, (metavar, text) in options.items():
            flag = f"--{name.replace('_', '-')}"
            flags[name] = Annotated[
                str | None, typer.Option(flag, metavar=metavar, help=text, rich_help_panel=panel)
            ]
    *declared, _ = inspect.signature(command).parameters.values()
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    vars(command)["__signature__"] = inspect.Signature([*declared, *shared])
    return command


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fxshard {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Split a model across any number of GPUs by rewriting its torch.fx graph.

    Exit status: 0 done, 1 does not fit, does not match or fails a check, 2 bad input, 3 a fault in fxshard.
    """


@app.command("plan")
@_with_plan_options
def _plan(
    model: Model,
    as_json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON, and no report.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save what --json prints.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the report as a page.")] = None,
    verbose: Verbose = False,
    **options: Flag,
) -> None:
    """Find how to split a model. Needs no GPU and reads no weights."""
    for flag, path in (("--output", output), ("--html", html)):
        if path and as_path(path, f"{flag} file").is_dir():
            raise FxshardError(f"{flag} needs a file name, and {path} is a folder.")
    if is_several(options["gpus"]):
        _sweep(model, str(options.pop("gpus")), options, as_json, output, html, verbose)
        return
    given = check_options(**options)
    try:
        with progress(verbose):
            from fxshard.api import plan as make_plan

            plan = make_plan(model, **given)
    except DoesNotFit as error:
        plan = error.plan
    saved_as = str(output) if output and plan.fits else None
    if saved_as:
        plan.save(saved_as)
    elif output:
        print_labelled(
            Console(stderr=True), "warning", "yellow", f"{output} is not written: the plan does not fit."
        )
    if html:
        from fxshard.visualize.page import html_page

        write_text(html, html_page(plan, saved_as), "report")
    if as_json:
        sys.stdout.write(plan_format.to_json(plan.to_dict()))
    else:
        Console().print(Report(plan, saved_as))
    if not plan.fits:
        raise typer.Exit(FAILED)


def _sweep(
    model: str,
    gpus: str,
    options: dict[str, Flag],
    as_json: bool,
    output: Path | None,
    html: Path | None,
    verbose: bool,
) -> None:
    """Do what `plan` does for several counts of GPUs."""
    check_sweep_options(gpus, **options)
    with progress(verbose):
        from fxshard.api import sweep as make_sweep

        sweep = make_sweep(model, gpus, **options)
    if output:
        write_text(output, plan_format.to_json(sweep.to_dict()), "sweep")
    if html:
        from fxshard.visualize.page import sweep_page

        write_text(html, sweep_page(sweep), "report")
    if as_json:
        sys.stdout.write(plan_format.to_json(sweep.to_dict()))
    else:
        Console().print(sweep)
    if not sweep.plans:
        raise typer.Exit(FAILED)


@app.command("verify")
@_with_plan_options
def _verify(model: Model, plan_file: PlanFile = None, verbose: Verbose = False, **options: Flag) -> None:
    """Compare the split model with the unsplit one: outputs, and gradients with --mode train."""
    given = check_options(**options)
    plan = Plan.load(plan_file) if plan_file else None
    with progress(verbose):
        from fxshard.verify import verify

        verdict = verify(model, plan, **given)
    table = Table("check", "error", "tolerance", "", box=None, pad_edge=False, header_style="dim")
    table.columns[0].overflow = "fold"
    for check in verdict.checks:
        result = Text("ok", "green") if check.ok else Text("MISMATCH", "bold red")
        table.add_row(Text(printable(check.name)), f"{check.error:.1e}", f"{check.tolerance:.1e}", result)
    word = ("MATCHES", "bold green") if verdict.ok else ("DOES NOT MATCH", "bold red")
    console = Console()
    console.print(Text.assemble(word, (f"  {printable(summary.headline(verdict.plan)[1])}", "bold")))
    console.print(Text(summary.facts(verdict.plan)["Layout"]))
    if verdict.inputs:
        console.print(Text(f"Compared on {verdict.inputs}"))
    console.print()
    console.print(table)
    if not verdict.ok:
        raise typer.Exit(FAILED)


@app.command("emit")
@_with_plan_options
def _emit(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")],
    weights: Annotated[bool, typer.Option("--weights", help="Write each rank's weights, too.")] = False,
    plan_file: PlanFile = None,
    verbose: Verbose = False,
    **options: Flag,
) -> None:
    """Write each rank's GraphModule as Python."""
    given = check_options(**options)
    plan = Plan.load(plan_file) if plan_file else None
    output = as_path(output, "--output folder")
    if output.exists() and not output.is_dir():
        raise FxshardError(f"--output needs a folder, and {output} is a file.")
    with progress(verbose):
        from fxshard.emit import emit

        written = emit(model, plan, output, weights=weights, **given)
    print(f"Wrote {counted(len(written), 'file')} to {printable(str(output))}")


@app.command("calibrate")
def _calibrate(
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The profile to write.")
    ] = Path("calibrated.toml"),
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to time each figure.")] = 1.0,
) -> None:
    """Measure this machine's speeds and write a profile to pass as --gpu."""
    with progress():
        from fxshard.cost_model.hardware.calibrate import calibrate

        gpu = calibrate(output, seconds)
    print(read_text(output, "gpu profile"))
    print(f"Wrote {printable(gpu.name)}. Pass it as --gpu to plan for this machine.")


@app.command("doctor")
def _doctor(
    gpus: Annotated[
        str | None, typer.Option(metavar="N", help="Check the first N GPUs, or N ranks on the CPU.")
    ] = None,
    devices: Annotated[
        str | None,
        typer.Option(metavar="LIST", help="A device for each rank, such as cuda:2,cuda:3, or cpu."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="The profile to plan with. Default: the devices' own.")
    ] = None,
    executor: Annotated[
        str | None, typer.Option(metavar="NAME", help="Check only one-process, or only torchrun.")
    ] = None,
    only: Annotated[
        str, typer.Option(metavar="TEXT", help="Run only the checks with this in their names.")
    ] = "",
    timeout: Annotated[
        float, typer.Option(metavar="S", help="The seconds after which a check counts as hung.")
    ] = DEFAULT_TIMEOUT_S,
    as_json: Annotated[bool, typer.Option("--json", help="Print the results as JSON.")] = False,
) -> None:
    """Check this machine: numbers, and planned against real memory and time. Downloads nothing."""
    from fxshard.doctor import report
    from fxshard.doctor.diagnose import diagnose

    given = check_options(gpus=gpus, gpu=gpu, executor=executor)
    names = () if devices is None else tuple(name.strip() for name in devices.split(","))
    with progress():
        results = diagnose(Settings(given.get("gpus"), names, gpu, only, timeout), given.get("executor"))
    if as_json:
        print(report.as_json(results))
    else:
        Console().print(report.as_text(results), soft_wrap=True)
    if has_failed(results):
        raise typer.Exit(FAILED)


def _skip_last_collection() -> None:
    """Spare the interpreter its collection of garbage at exit."""
    if "triton" not in sys.modules:  # part of torch's CUDA builds; it prints a list of what is left
        gc.freeze()


def main(args: list[str] | None = None) -> None:
    """Run a command, and end in SystemExit. A crash has its own status, so it can't pass for a verdict."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may not exist in the terminal's encoding
    if args is None and sys.argv[1:2] == ["plan"]:
        # Nearly all that imports and planning allocate lives until the process ends, so looking for
        # garbage, then or on the way out, only costs seconds.
        gc.disable()
        atexit.register(_skip_last_collection)
    try:
        app(args, prog_name="fxshard")
    except DoesNotFit as error:
        Console().print(error.plan)
        sys.exit(FAILED)
    except FxshardError as error:
        print_labelled(Console(stderr=True), "error", "bold red", error)
        sys.exit(BAD_INPUT)
    except Exception:
        traceback.print_exc()
        sys.exit(CRASHED)
