"""Writes random modules as source text, one statement at a time.

A statement takes any earlier tensors and any of their dimensions. It is kept if torch can run it, forward
and backward, on two batches of different sizes.
"""

import math
import random
import textwrap

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, WORDS = 6, 9
NAMES = {"math": math, "torch": torch, "F": F, "nn": nn}

# {a} and {b} are tensors, {d} and {e} are dimensions of {a}, and {t} is the new tensor.
POINTWISE = [
    "{a}.tanh()",
    "F.gelu({a})",
    "{a} * {b}.sin()",
    "{a} + {b}",
    "torch.sub({a}, {b}, alpha=0.3)",
    "1 - {a}",
    "2.5 / ({a}.square() + 1)",
    "torch.div(1.5, {a}.square() + 1)",
    "{a} / ({b}.square() + 1)",
    "-{a} * 0.5",
    "torch.where({b} > 0.123, {a}, 0.2)",
    "{a}.detach() * {a}",
    "{a}.clone()",
    "{a}.contiguous()",
    "torch.lerp({a}, {b}, 0.3)",
    "{a}.to(torch.float64, copy=True)",
    "torch.zeros_like({a}) + {b}",
    "torch.ones_like({a})",
    "torch.addcmul({a}, {a}, {b})",
    "({a} * 1j).conj().imag",
    "{a}.square().add(1).log()",
]
SIZES = [
    "{a} / max({a}.shape[{d}], 1)",
    "{a} * ({a}.shape[{d}] % 3 + 1)",
    "{a} * len(str({a}.shape[{d}] * 3))",
    "{a} + ({a}.shape[{d}] ^ 5) + ({a}.shape[{e}] & 6) + ({a}.shape[{d}] << 1)",
    "{a} * math.log(S + 2)",
    "{a} + {{2: 0.5, 5: 1.5}}.get({a}.shape[{d}], 0)",
    "{a} + float(f'0.{{S:02d}}')",
    "{a} * divmod(B, 2)[1]",
    "{a} * 2 if isinstance({a}.shape[{d}], int) else {a}",
    "{a}.sin() if B == S else {a}.cos()",
    "{a}.sin() if {a}.shape[{d}] > 3 else {a} * 2",
    "{a} + torch.tensor({a}.shape[{d}]) / 7",
    "{a} * round(S / 3, 1)",
    "{a} * (S + 1) ** -0.5",
    "{a} + -(-B // 2)",
    "{a} * sum(range(S)) / 9",
    "{a} * scale",
    "{a} * (scale % 0.7 + (S / 4) % 1)",
    "{a} / count",
    "{a} * self.gain",
    "{a} * 2 if count % 2 else {a}",
    "{a} + mask.sum().item()",
    "{a} * x.square().sum().item() / 50",
    "{a} * 3 if self.training else {a}",
    "{a} + (S > 2) + B // 2 * 0.1",
]
VIEWS = [
    "{a}.transpose({d}, {e})",
    "{a}.flatten(*sorted([{d}, {e}]))",
    "{a}.unsqueeze({d})",
    "{a}.flatten()",
    "{a}.unflatten({d}, (2, -1))",
    "{a}.unflatten({d}, (B, -1))",
    "{a}.select({d}, -1)",
    "{a}.select({d}, 0)",
    "{a}.narrow({d}, 1, {a}.shape[{d}] - 1)",
    "{a}[..., ::2]",
    "{a}[..., 1:4]",
    "{a}[:, :-1]",
    "{a}[1:]",
    "{a}.chunk(2, {d})[1]",
    "{a}.reshape({a}.shape[::-1])",
    "{a}.mH",
    "{a}.diagonal(0, {d}, {e})",
    "torch.einsum('i...j->j...i', {a})",
    "{a}.hsplit([1])[0]",
    "torch.atleast_3d({a})",
    "{a}.movedim({d}, 0)",
    "{a}.unsqueeze(1).expand(-1, 2, *{a}.shape[1:])",
    "{a}.expand(B, *{a}.shape)",
    "{a}.unfold({d}, 2, 1)",
    "torch.view_as_real(torch.view_as_complex({a}.unflatten(-1, (-1, 2)))).flatten(-2)",
    "{a}.squeeze()",
]
ALONG = [
    "{a}.sum({d})",
    "{a}.mean({d}, keepdim=True)",
    "{a}.mean({d})",
    "{a}.sum()",
    "{a}.mean()",
    "{a}.softmax({d})",
    "{a}.cumsum({d})",
    "{a}.logsumexp({d})",
    "{a}.var({d}, correction=0)",
    "{a}.flip({d})",
    "{a}.roll(1, {d})",
    "torch.cat([{a}, {b}], {d})",
    "torch.stack([{a}, {b}], {d})",
    "{a}.repeat_interleave(2, {d})",
    "{a}.repeat(2, *[1] * {a}.dim())",
    "F.pad({a}, (1, 0, 0, 1))",
    "{a} @ {b}.mT",
    "{a}.mT @ {b}",
    "{a}.tril()",
    "torch.einsum('i...,i...->...', {a}, {b})",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "{a}[mask]",
    "{a}[labels[:, 0] > 2]",
    "{a}[torch.arange(B), mask.sum(1) - 1]",
    "{a}[ids[:, 0] % B]",
    "{a}[..., [1, 0, 1]]",
    "F.scaled_dot_product_attention({a}, {b}, {b}, is_causal=True)",
    "({a} > 0.123).sum({d}) / 3",
    "({a} > 0.123).sum() * 0.5",
    "({a} > 0.123).any({d}) * 1.0",
    "({a} > 2.5).sum(dtype=torch.bool) * 1.0",
    "{a}.sum({d}).mul(1.2345).add(0.0371).long() * 0.1",
    "{a} * {a}.clamp(max=1.5).add(-1.5).reciprocal().isinf().any()",
    "(({a} > 0.123).sum() + B) // 2 * 0.1",
    "{a}.square().add(1).norm(dim={d})",
    "{a}.sigmoid().prod({d})",
]
LOSSES = [
    "F.cross_entropy({a}.flatten(0, 1), labels.flatten(), reduction={r})",
    "F.cross_entropy({a}[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction={r})",
    "F.cross_entropy({a}.mT, labels, label_smoothing=0.2, reduction={r})",
    "F.cross_entropy({a}, {b}.softmax(1), reduction={r})",
    "F.cross_entropy({a}[mask], ids[mask] % 3, reduction={r})",
    "F.nll_loss({a}.flatten(0, 1), labels.flatten(), self.table.detach().exp(), reduction={r})",
    "F.cross_entropy({a}.flatten(), {b}.flatten().softmax(0), reduction={r})",
    "F.mse_loss({a}, {b}, reduction={r})",
    "F.smooth_l1_loss({a}, {b}, beta=0.7, reduction={r})",
    "F.kl_div({a}, {b}.sigmoid(), reduction={r})",
    "F.kl_div({a}, {b}, reduction='batchmean', log_target=True)",
    "F.binary_cross_entropy_with_logits({a}, {b}.sigmoid().detach(), reduction={r})",
]
STATEMENTS = [
    "{a}.mul_(0.5)",
    "{a}.add_({b}.detach().sin())",
    "{a}.copy_({b} * 1)",
    "{a}[0] = 0.25",
    "{a}[..., 1:] += 1",
    "{a}[mask] = -0.5",
    "{a}.transpose({d}, {e})[-1] *= 2",
    "{a}.reshape(-1)[:1] += 2",
    "{a}.masked_fill_({b} > 0.123, 1)",
    "self.table.mul_(0.9).add_({a}.detach().mean().tanh())",
    "self.table[1:3] = self.table[:2] * 0.5",
    "self.table = self.table * 0.5 + {a}.detach().sum().tanh()",
    "self.table.data.add_({a}.sum().tanh().data)",
    "{t} = self.table.clone()",
    "{t} = {a} * self.table",
    "{t} = self.table[:3]",
    "{t} = torch.tensor([1.0, 2.0, 3.0])",
    "self.calls += 1\n{t} = {a} + self.calls",
    "{t} = {a} * (2 if self.is_warm else 1)\nself.is_warm = True",
    "self.offset = self.offset * 0.5 + x.mean()\n{t} = {a} + self.offset",
    "with torch.no_grad():\n    {t} = {a}.cos()",
    "{t} = {a} if x is y else {a} + y.sum()",
    # The draw cancels only if all its uses see the same one.
    "noise = torch.rand_like({a}) + 1\n{t} = {a} * noise * (1 / noise.flip({d})).flip({d})",
    "noise = F.dropout(torch.ones_like({a})) + 1\n{t} = {a} * noise / noise.roll(1, {d}).roll(-1, {d})",
]
# {n} is the size of {a}'s last dimension, and {w} the new module or weight.
LAYERS = [
    ("nn.Linear({n}, {m})", "{w}({a})"),
    ("nn.Linear({n}, {m}, bias=False)", "{w}({a})"),
    ("nn.Linear({n}, WIDTH)", "{w}({a})"),
    ("nn.LayerNorm({n}, eps=0.1)", "{w}({a})"),
    ("nn.Sequential(nn.Linear({n}, {m}), nn.Tanh(), nn.Linear({m}, {n}))", "{a} + {w}({a})"),
    ("nn.Parameter(torch.randn({n}))", "{a} * {w}"),
    ("nn.Parameter(torch.randn({n}, {m}))", "{a} @ {w} @ {w}.T"),
    ("nn.Parameter(torch.randn({n}, {m}))", "{w}.clone()"),
    ("nn.Conv1d({n}, {m}, 3, padding=1)", "{w}({a}.mT).mT"),
    ("nn.BatchNorm1d({n}, eps=0.1)", "{w}({a}.flatten(0, -2))"),
    ("nn.Linear({n}, {m}).requires_grad_(False)", "{w}({a})"),
    ("nn.MultiheadAttention({n}, 2, batch_first=True)", "{w}({a}, {a}, {a})[0]"),
]

_MEMBERS = [
    "self.words, self.mix = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH)",
    "self.register_buffer('table', torch.rand(WIDTH))",
    "self.gain, self.calls, self.is_warm = 1.5, 0, False",
    "self.offset = torch.zeros(())",
]
_START = ["B, S = ids.shape", "t0 = x", "t1 = self.words(ids)", "t2 = self.mix(x + t1)"]
_PROBES = [(3, 7), (5, 4)]
MOST_ELEMENTS = 4000


def make_batch(rng, rows, length):
    """Rows have different numbers of labels. `y` is at times the very tensor that `x` is."""
    mask = torch.arange(length) < torch.randint(1, max(length, 1) + 1, (rows, 1))
    x = torch.randn(rows, length, WIDTH)
    return {
        "ids": torch.randint(WORDS, (rows, length)),
        "x": x if rng.random() < 0.8 else x.transpose(0, 1).contiguous().transpose(0, 1),
        "y": x if rng.random() < 0.3 else torch.randn(rows, length, WIDTH),
        "mask": mask,
        "labels": torch.randint(WIDTH, (rows, length)).masked_fill(~mask, -100),
        "scale": rng.uniform(-2, 2),
        "count": rng.choice([-3, 1, 2, 3, 10, 17]),
    }


def source_of(members, statements, result):
    def block(lines):
        return textwrap.indent("\n".join(lines), " " * 8)

    return (
        f"WIDTH, WORDS = {WIDTH}, {WORDS}\n"
        f"class Net(nn.Module):\n    def __init__(self):\n{block(['super().__init__()', *members])}\n"
        "    def forward(self, ids, x, y, mask, labels, scale, count):\n"
        f"{block([*statements, f'return {result}'])}\n"
    )


def build(source):
    names = dict(NAMES, __name__="generated")
    exec(source, names)
    return names["Net"]()


def _shapes(rng, members, statements, tensors):
    """Return each tensor's shapes on the two probes, or None if the statements are no sound program."""
    shapes = []
    for size in _PROBES:
        try:
            made = build(source_of(members, statements, f"[{', '.join(tensors)}]"))(**make_batch(rng, *size))
            sum(x.sum() for x in made).backward()
        except (RuntimeError, IndexError, ValueError, AssertionError, TypeError):
            return None
        if not all(0 < x.numel() < MOST_ELEMENTS and x.abs().max() < 1e3 for x in made):
            return None
        shapes.append([x.shape for x in made])
    return dict(zip(tensors, zip(*shapes)))


def random_program(seed):
    """Return the source of a class `Net`, whose forward pass gives a loss and some of its tensors."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    members, statements = list(_MEMBERS), list(_START)
    shapes = _shapes(rng, members, statements, ["t0", "t1", "t2"])
    wanted = len(statements) + rng.randint(2, 9)
    while len(statements) < wanted:
        tensors = list(shapes)
        a = rng.choices(tensors, [2**i for i in range(len(tensors))])[0]
        first, _ = shapes[a]
        fields = {"a": a, "b": rng.choice(tensors), "t": f"t{len(tensors)}", "w": f"self.w{len(members)}"}
        fields |= {name: rng.randrange(max(len(first), 1)) for name in "de"}
        fields |= {"n": first[-1] if first else 0, "m": rng.randint(1, 12)}
        fields["r"] = repr(rng.choice(["mean", "sum", "none"]))
        kind = rng.choices(
            [POINTWISE, SIZES, VIEWS, ALONG, LOSSES, STATEMENTS, LAYERS], [2, 1, 3, 3, 2, 3, 4]
        )[0]
        template, new_members = rng.choice(kind), []
        if kind is LAYERS:
            new_members, template = [f"{{w}} = {template[0]}".format(**fields)], template[1]
        statement = (template if kind is STATEMENTS else f"{{t}} = {template}").format(**fields)
        made = tensors + [fields["t"]] * (f"{fields['t']} = " in statement)
        if new_shapes := _shapes(rng, members + new_members, [*statements, statement], made):
            members, statements, shapes = members + new_members, [*statements, statement], new_shapes
    tensors = list(shapes)
    terms = [f"{name}.sin().{rng.choice(['sum', 'mean'])}()" for name in ("t2", rng.choice(tensors))]
    loss = " + ".join([*terms, f"{tensors[-1]}.mean()"])
    returned = ", ".join([tensors[-1], *rng.choices(tensors, k=2)])
    return source_of(members, statements, f"{{'loss': {loss}, 'tensors': [{returned}]}}")
