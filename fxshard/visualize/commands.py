"""The lines that run a plan, broken so that they can still be pasted."""

import json
import math
import shlex
from collections.abc import Callable

from rich.cells import cell_len

from fxshard.core.choices import DEFAULT_GPUS_PER_NODE, DEFAULT_HEADROOM
from fxshard.core.plan import Plan
from fxshard.core.request import Request, Workload
from fxshard.core.units import spell_bytes, spell_limits
from fxshard.visualize.names import printable

_PYTHON_MARGIN = 5  # columns for an argument's indent and comma
_SHELL_MARGIN = 4  # columns for a continued line's indent and backslash


def run_lines(plan: Plan, saved_as: str | None, width: int) -> list[str]:
    """Return Python that compiles the plan, then shell commands. No line is wider than `width`."""
    options = options_of(plan)
    if saved_as is not None:  # the file says all the rest
        options = {key: value for key, value in options.items() if key == "trust_remote_code"}
    elif plan.gpus > 1:  # `compile` would plan for the executor that it finds itself in
        options["executor"] = plan.request.executor
    lines = _python_lines(plan, options, saved_as, width)
    gpus_per_node = plan.request.cluster.gpus_per_node
    one_node = plan.gpus <= gpus_per_node
    if not one_node or plan.request.executor == "torchrun":
        lines.append("# one process drives every GPU; or one for each:" if one_node else "# on each node:")
        lines += _command(_torchrun(plan.gpus, gpus_per_node), width)
    if plan.model.loadable:
        lines.append("# to compare it with the unsplit model:")
        lines += _command(_verify(plan.model.name, options, saved_as), width)
    return lines


def _python_lines(plan: Plan, options: dict[str, object], saved_as: str | None, width: int) -> list[str]:
    lines = []
    arguments = _literals(plan.model.name, width) if plan.model.loadable else ["model,"]
    if saved_as is not None:
        lines += _call("plan = fxshard.Plan.load(", _literals(saved_as, width), width)
    if saved_as is not None or not plan.model.loadable:  # example inputs have no spelling as options
        arguments.append("plan,")
    if saved_as is not None or plan.model.loadable:
        for key, value in options.items():
            arguments += _literals(value, width, f"{key}=")
    return lines + _call("model = fxshard.compile(", arguments, width)


def _verify(name: str, options: dict[str, object], saved_as: str | None) -> list[list[str]]:
    """Return the words of `fxshard verify`, each flag together with its value."""
    groups = [["fxshard", "verify"], [f"./{name}" if name.startswith("-") else name]]
    if saved_as is not None:
        groups.append(["--plan", saved_as])
    for key, value in options.items():
        flag = key.replace("_", "-")
        if isinstance(value, bool):
            groups.append([f"--{flag}" if value else f"--no-{flag}"])
        else:
            groups.append(
                [f"--{flag}", ",".join(map(str, value)) if isinstance(value, tuple) else str(value)]
            )
    return groups


def options_of(plan: Plan) -> dict[str, object]:
    """Return the options that give this plan again. Pinning its degrees could move stage boundaries."""
    request, cluster = plan.request, plan.request.cluster
    options: dict[str, object] = {"gpus": plan.gpus, "gpu": cluster.spelled}
    if any(limit != cluster.gpu_of(rank).memory_bytes for rank, limit in enumerate(cluster.limits_bytes)):
        options["memory"] = spell_limits(cluster.limits_bytes)
    if cluster.host_memory_bytes is not None:
        options["host_memory"] = spell_bytes(cluster.host_memory_bytes)
    if cluster.gpus_per_node != DEFAULT_GPUS_PER_NODE:
        options["gpus_per_node"] = cluster.gpus_per_node
    for key, value in vars(request.workload).items():
        if key not in request.assumed and (value != getattr(Workload, key) or key in ("batch", "seq")):
            options[key] = value
    options |= request.pins.chosen
    for key, value in request.loading.chosen.items():  # as text, which both Python and a flag take
        value = ",".join(value) if isinstance(value, tuple) else value
        options[key] = json.dumps(value) if isinstance(value, dict) else value
    for key in ("offload", "objective", "slack", "executor", "trust_remote_code"):
        if getattr(request, key) != getattr(Request, key):
            options[key] = getattr(request, key)
    if request.headroom != DEFAULT_HEADROOM:
        options["headroom"] = request.headroom
    return options


def _torchrun(gpus: int, gpus_per_node: int) -> list[list[str]]:
    """Return the words of the torchrun command, each flag together with its value."""
    if gpus <= gpus_per_node:  # --standalone picks a free port
        return [["torchrun", "--standalone"], ["--nproc-per-node", str(gpus)], ["your_script.py"]]
    return [
        ["torchrun"],
        ["--nnodes", str(math.ceil(gpus / gpus_per_node))],
        ["--nproc-per-node", "GPUS_OF_THIS_NODE" if gpus % gpus_per_node else str(gpus_per_node)],
        ["--node-rank", "NODE"],
        ["--master-addr", "HOST"],
        ["--master-port", "FREE_PORT"],
        ["your_script.py"],
    ]


def _pieces(text: str, quote: Callable[[str], str], width: int) -> list[str]:
    """Return `text` as quoted pieces of at most `width` columns."""
    pieces = [""]
    for char in text:
        if pieces[-1] and cell_len(quote(pieces[-1] + char)) > width:
            pieces.append("")
        pieces[-1] += char
    return [quote(piece) for piece in pieces]


def _literals(value: object, width: int, prefix: str = "") -> list[str]:
    """Return one argument in pieces. Python joins adjacent string literals, so a long one can span lines."""
    pieces = (
        _pieces(value, repr, width - len(prefix) - _PYTHON_MARGIN)
        if isinstance(value, str)
        else [repr(value)]
    )
    pieces[0] = prefix + pieces[0]
    pieces[-1] += ","
    return pieces


def _call(opening: str, arguments: list[str], width: int) -> list[str]:
    """Return the lines of a Python call."""
    one_line = f"{opening}{' '.join(arguments).removesuffix(',')})"
    if cell_len(one_line) <= width:
        return [one_line]
    lines = [f"    {arguments[0]}"]
    for argument in arguments[1:]:
        if cell_len(f"{lines[-1]} {argument}") <= width:
            lines[-1] += f" {argument}"
        else:
            lines.append(f"    {argument}")
    return [opening, *lines, ")"]


def _command(groups: list[list[str]], width: int) -> list[str]:
    """Return the lines of a shell command. A flag stays on one line with its value where they fit."""
    lines = [shlex.join(groups[0])]
    for group in groups[1:]:
        words = [_pieces(printable(word), shlex.quote, width - _SHELL_MARGIN) for word in group]
        together = " ".join("".join(pieces) for pieces in words)
        if cell_len(together) <= width - _SHELL_MARGIN:
            words = [[together]]
        for first, *rest in words:
            if cell_len(f"{lines[-1]} {first} \\") <= width:
                lines[-1] += f" {first}"
            else:
                lines[-1] += " \\"
                lines.append(f"  {first}")
            for piece in rest:  # with no space at the break, the shell joins them into one word
                lines[-1] += "\\"
                lines.append(piece)
    return lines
