"""For one setting: the cuts that serve an objective, and the fewest blocks to recompute."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fxshard.cost_model.graph_arrays import Array
from fxshard.cost_model.segment_costs import Spans
from fxshard.cost_model.stage_costs import Setting, stage_costs
from fxshard.passes.pipeline import NEVER
from fxshard.search import cuts
from fxshard.search.cuts import StageTables
from fxshard.search.pricing import Lowered, Priced, Pricer, rounds

PLACES = 160  # to cut at, besides the starts of blocks; more of them only slow the search down
_MOST_SHARES = 6
_RETRIES = 4
_TABLE_ERROR = 1.02  # the tables recompute a share of a stage, where a plan recomputes whole blocks


def places(lowered: Lowered, stages: int) -> Array:
    """The anchors at which a stage may begin: in a deep model, the narrowest of each stretch."""
    gaps, blocks = lowered.profile.gaps, lowered.profile.blocks
    usable = np.array([0] + [k for k, width in enumerate(gaps.widths) if k and width < NEVER])
    wanted = max(PLACES, 3 * stages)
    if len(usable) <= wanted:
        return usable
    weight, position = lowered.holdings.uses
    held = np.bincount(
        np.searchsorted(gaps.starts, position), lowered.holdings.nbytes[weight, 0], len(blocks)
    )
    before = (np.cumsum(held) - held)[usable] / held.sum()
    stretch = ((before + np.arange(len(usable)) / len(usable)) / 2 * wanted).astype(int)
    narrowest: dict[int, int] = {}
    for k, each in zip(usable, stretch):
        if each not in narrowest or gaps.widths[k] < gaps.widths[narrowest[each]]:
            narrowest[each] = k
    return np.union1d([0, *narrowest.values()], np.intersect1d(np.flatnonzero(np.diff(blocks)) + 1, usable))


def _recomputations(setting: Setting, lowered: Lowered) -> list[Array]:
    """The least and the most that the pins allow, or just one of them."""
    none = np.zeros(lowered.profile.block.max() + 1, bool)
    pin = setting.request.pins.recompute if setting.request.workload.mode == "train" else "none"
    return [none] if pin == "none" else [~none] if pin == "full" else [none, ~none]


@dataclass(frozen=True)
class _Options:
    """For each stage, tables with the least and with the most recomputation, as shares of the limit."""

    anchors: Array
    fullness: list[tuple[Array, Array]]
    seconds: list[tuple[Array, Array]]
    tail_s: list[Array]
    sent: list[Array]
    microbatches: int

    def under(self, limit: float) -> list[StageTables]:
        tables = []
        for (plain, lean), (quick, slow), tail_s, sent in zip(
            self.fullness, self.seconds, self.tail_s, self.sent
        ):
            with np.errstate(invalid="ignore"):
                share = np.clip((plain - limit) / np.maximum(plain - lean, 1e-30), 0, 1)
            seconds = quick + share * (slow - quick)
            tables.append(StageTables(seconds, (self.microbatches - 1) * seconds + tail_s, sent))
        return cuts.within(tables, [np.minimum(*pair) <= limit for pair in self.fullness])


def _plausible(spans: Spans, setting: Setting, most_seconds: float) -> tuple[Array, ...]:
    """The spans worth pricing: in a long pipeline no stage takes many times its share."""
    share = _MOST_SHARES * setting.limits.max() / setting.limits.min() / setting.pp
    seconds = spans.forward_s + spans.backward_s
    hopeful = seconds[0, -1] + (setting.microbatches - 1) * seconds <= most_seconds * _TABLE_ERROR
    for table in (spans.weights, seconds):
        hopeful &= table <= max(share * table[0, -1], 3 * np.diag(table).max())
    return np.nonzero(np.triu(hopeful))


def _options(pricer: Pricer, setting: Setting, most_seconds: float = np.inf) -> _Options | None:
    """From the group's fullest rank. The chosen cuts are then priced for all of them."""
    lowered = pricer.lowered(setting)
    anchors = places(lowered, setting.pp)
    if len(anchors) < setting.pp:
        return None
    rank = int(lowered.holdings.nbytes.sum(0).argmax())
    spans = [
        pricer.spans(setting, anchors, mask, rank).pick((..., 0))
        for mask in _recomputations(setting, lowered)
    ]
    first, last = kept = _plausible(spans[0], setting, most_seconds)
    if not len(first):
        return None
    spans, totals = [each.pick(kept) for each in spans], pricer.totals(setting)

    def table(values: Array, rest: float) -> Array:
        made = np.full((len(anchors), (last - first).max() + 1), rest)
        made[first, last - first] = values
        return made

    made = _Options(anchors, [], [], [], [], setting.microbatches)
    for stage in range(setting.pp):
        costs = [stage_costs(setting, each, totals, stage) for each in spans]
        ends = costs[0], costs[-1]
        made.fullness.append(tuple(table(c.peak / setting.limits[stage].min(), np.inf) for c in ends))  # type: ignore[arg-type]
        made.seconds.append(tuple(table(c.forward_s + c.backward_s, 0.0) for c in ends))  # type: ignore[arg-type]
        made.tail_s.append(table(ends[0].tail_s, 0.0))
        made.sent.append(table(ends[0].sent_per_microbatch * rounds(setting).mean() + ends[0].sent_once, 0.0))
    return made


def fit(pricer: Pricer, setting: Setting, starts: tuple[int, ...], limit: float | None) -> Priced:
    """Recompute only what it takes to be at most `limit` full; with None, to be as empty as can be."""
    lowered = pricer.lowered(setting)
    masks = _recomputations(setting, lowered)

    def fullness(priced: Priced) -> Array:
        return (priced.peaks / setting.limits).max(1)

    plain = pricer.price(setting, starts, masks[0])
    if len(masks) == 1 or (limit is not None and plain.fullness <= limit):
        return plain
    lean = pricer.price(setting, starts, masks[-1])
    limit = max(limit or 0, np.minimum(fullness(plain), fullness(lean)).max())
    queues = _most_useful_first(pricer, setting, starts)
    low = np.zeros(len(starts), int)
    high = np.where(fullness(plain) <= limit, 0, [len(queue) for queue in queues])

    def priced_with(counts: Array) -> Priced:
        mask = masks[0].copy()
        mask[np.concatenate([queue[:n] for queue, n in zip(queues, counts)])] = True
        return pricer.price(setting, starts, mask)

    while (low < high).any():  # all stages are bisected at once
        middle = np.where(low < high, (low + high) // 2, high)
        enough = fullness(priced_with(middle)) <= limit
        low, high = np.where(enough | (low >= high), low, middle + 1), np.where(enough, middle, high)
    found = priced_with(high)
    return found if found.fullness <= limit else min((found, plain, lean), key=lambda priced: priced.fullness)


def _most_useful_first(pricer: Pricer, setting: Setting, starts: tuple[int, ...]) -> list[Array]:
    """Each stage's blocks, by the bytes saved for a second. Its last block is needed again at once."""
    profile, loads = pricer.lowered(setting).profile, pricer.loads(setting)
    item, position = profile.keeps[:, np.unique(profile.keeps[0], return_index=True)[1]]
    blocks, inside = profile.block.max() + 1, profile.region >= 0
    saved = np.bincount(profile.block[position], loads.owned[item, 0] * inside[position], blocks)
    saved += np.bincount(profile.block, loads.kept[:, 0] * inside, blocks)
    worth = np.round(
        np.log1p(saved / (np.bincount(profile.block, loads.compute_s[:, 0] * inside) + 1e-12)), 1
    )
    queues = []
    for own in np.split(profile.blocks, starts[1:]):
        *early, last = np.unique(own) if len(own) else [0]
        queues.append(np.array([*sorted(early, key=lambda block: -worth[block]), last]))
    return queues


def _solve(
    pricer: Pricer,
    setting: Setting,
    choose: Callable[[list[StageTables]], list[int] | None],
    most_seconds: float,
) -> Priced | None:
    if setting.pp == 1:
        found = fit(pricer, setting, (0,), 1)
        return found if found.fits else None
    options, limit = _options(pricer, setting, most_seconds), 1.0
    for _ in range(_RETRIES if options else 0):
        assert options is not None
        tables = options.under(limit)
        chosen = choose(tables)
        if chosen is None or cuts.step_of(tables, chosen) > most_seconds * _TABLE_ERROR:
            return None
        found = fit(pricer, setting, tuple(map(int, options.anchors[chosen])), 1)
        if found.fits:
            return found
        limit /= found.fullness * 1.002  # another rank of some group is fuller than the one in the tables
    return None


def fastest(pricer: Pricer, setting: Setting, most_seconds: float = np.inf) -> Priced | None:
    """None if nothing fits, and maybe if nothing takes less than `most_seconds`."""
    return _solve(pricer, setting, cuts.fastest, most_seconds)


def quietest(pricer: Pricer, setting: Setting, most_seconds: float) -> Priced | None:
    slack = setting.request.slack
    found = _solve(pricer, setting, lambda tables: cuts.quietest(tables, slack, most_seconds), most_seconds)
    return found if found and found.step_s <= most_seconds else None


def emptiest(pricer: Pricer, setting: Setting) -> Priced | None:
    """Whether it fits or not. None if the graph has too few places to cut."""
    if setting.pp == 1:
        return fit(pricer, setting, (0,), None)
    options = _options(pricer, setting)
    if options is None:
        return None
    least = cuts.lowest_peak([np.minimum(*pair) for pair in options.fullness])
    chosen = cuts.fastest(options.under(least)) if np.isfinite(least) else None
    return chosen and fit(pricer, setting, tuple(map(int, options.anchors[chosen])), None)  # type: ignore[return-value]
