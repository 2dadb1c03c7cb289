"""The docs name all that is public, their links lead somewhere, and their listings and examples run."""

import dataclasses
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
import typer

import fxshard
from fxshard import cli, options
from fxshard.core import choices
from fxshard.emit import emit
from fxshard.frontend.load.tasks import TASKS
from fxshard.verify import verify

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fxshard.__file__).parent  # not under ROOT when a wheel is tested
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TINY_MODEL = ROOT / "tests/data/release-0.1/model"
FENCED = re.compile(r"^```.*?^```", re.S | re.M)


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def section(title):
    """Return one section of the API reference, with its subsections."""
    return page("api.md").split(f"\n## {title}\n")[1].split("\n## ")[0]


def names_with_a_row(text):
    """Return the names in the first column of the tables in a text."""
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", text, re.M))
    return set(re.findall(r"`([\w.]+)[`(]", first_cells))


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_reference_has_every_public_name():
    assert {f"fxshard.{name}" for name in fxshard.__all__} <= names_with_a_row(page("api.md"))


def test_the_reference_has_every_option_and_no_other():
    text = section("Options")
    assert names_with_a_row(text) == set(options._PARSERS)
    values = {*TASKS, *(word for words in choices.WORDS.values() for word in words)}
    assert values <= set(re.findall(r"`([\w-]+)`", text))


def test_the_reference_has_every_member_of_the_split_model():
    assert public(vars(fxshard.ShardedModel)) <= names_with_a_row(section("The split model"))


def test_the_reference_has_every_member_of_a_plan():
    members = {*vars(fxshard.Plan), *(field.name for field in dataclasses.fields(fxshard.Plan))}
    assert public(members) - {"renderer"} == names_with_a_row(section("Plan objects"))


def test_the_reference_has_every_argument_of_every_function():
    exported = [getattr(fxshard, name) for name in fxshard.__all__]
    for function in [*filter(inspect.isfunction, exported), verify, emit]:
        name = function.__name__
        written = re.search(rf"^(?:fxshard\.)?{name}\((.*)\)", section(name), re.M)[1]
        assert re.findall(r"(?:^|, )\**(\w+)", written) == list(inspect.signature(function).parameters)


def test_the_reference_has_every_command_and_flag():
    text = section("Commands")
    for name, command in typer.main.get_command(cli.app).commands.items():
        (row,) = re.findall(rf"^\| `fxshard {name}\b.*", text, re.M)
        own = [each for each in command.params if each.name not in {*options._PARSERS, "model", "verbose"}]
        assert {flag for each in own for flag in each.opts} <= set(re.findall(r"`(-[\w-]+)", row))


def test_the_reference_has_every_environment_variable():
    source = "".join(file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py"))
    assert set(re.findall(r"FXSHARD_[A-Z_]+", source)) <= names_with_a_row(section("Environment variables"))


def prose_of(path):
    return FENCED.sub("", path.read_text(encoding="utf-8"))


def anchors_of(path):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_lead_somewhere(path):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose_of(path)):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        if file.startswith("../fxshard/"):
            target = PACKAGE / file.removeprefix("../fxshard/")
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken


def test_the_readme_has_the_counts_of_the_sweep():
    models, readme = page("models.md"), " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    count = re.match(r"# Models\n\n(\*\*(\d+) of all \d+ model types .*?\*\*)", models)
    matching = re.findall(r"^\|.*% \| (?:yes|in float64) \|(?: (?:yes|in float64|-) \|){2}", models, re.M)
    assert count[1] in readme
    assert int(count[2]) == len(matching)


def trimmed(code):
    """Return a graph's code without the lines that fetch weights and the assignments that free values."""
    lines = [line.partition(";")[0] for line in code.splitlines() if line.strip() and " = self." not in line]
    return "\n".join(lines)


def test_the_listings_in_concepts_are_real():
    text, namespace = page("concepts.md"), {"__name__": "concepts"}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], namespace)
    listings = re.findall(r"`(\w+)\.graphs\[(\d)\]\.code`:\n\n```text\n(.*?)\n```", text, re.S)
    assert len(listings) == 4
    for model, rank, listing in listings:
        assert trimmed(namespace[model].graphs[int(rank)].code) == listing


@pytest.fixture
def run_example(monkeypatch, capsys):
    """Return a function that runs an example in this process, and returns the losses that it printed."""

    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]

    return run


def test_the_example_of_an_own_module(run_example):
    assert len(run_example("own_module.py", "--steps", 2)) == 2  # it compares the numbers itself


def test_the_example_of_lora(run_example, tmp_path):
    first, *_, split, reopened = run_example("lora.py", "--gpus", 2, "--steps", 3, "--output", tmp_path)
    assert split < first and split == pytest.approx(reopened, abs=1e-3)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_the_example_of_resuming(run_example, tmp_path):
    def train(gpus, steps, folder):
        flags = ["--gpus", gpus, "--steps", steps, "--output", tmp_path / folder]
        return run_example("resume.py", "--model", TINY_MODEL, *flags)

    assert train(2, 4, "resumed") + train(3, 8, "resumed") == pytest.approx(train(1, 8, "straight"), abs=2e-4)


def test_the_example_of_two_nodes_in_one_process(run_example, tmp_path):
    flags = ["--gpus", 4, "--gpus-per-node", 2, "--steps", 2, "--output", tmp_path]
    assert len(run_example("two_nodes.py", "--model", TINY_MODEL, *flags)) == 2
    assert (tmp_path / "config.json").exists()
