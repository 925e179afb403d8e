"""Answers written from the text of each exercise, none of them among its known mistakes."""

import math
from copy import deepcopy
from functools import cache
from statistics import geometric_mean, median, median_high

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torch import nn
from torch.func import functional_call, grad
from torch.nn import functional as F

import rlnb
from tests.lessons.test_course import EXERCISES, name

BY_NAME = {name(exercise): exercise for exercise in EXERCISES}
S = type("Solutions", (), {key: staticmethod(e.solution) for key, e in BY_NAME.items()})


def updating(average, copy=lambda network: list(network.buffers())):
    @torch.no_grad()
    def update(source, target, tau):
        for s, t in zip(average(source), average(target), strict=False):
            t.lerp_(s, tau)
        for s, t in zip(copy(source), copy(target), strict=True):
            t.copy_(s)

    return update


def of(kind, tensors):
    return lambda net: [x for m in net.modules() if isinstance(m, kind) for x in tensors(m)]


def pairs_by(key):
    def pairs(targets, sources):
        kept = {}
        for t, s in zip(targets, sources, strict=True):
            if t.data_ptr() != s.data_ptr():
                kept.setdefault(key(t, s), (t, s))
        return list(kept.values())

    return pairs


def merging(pick):
    def merge(old, new):
        both = {**old, **new}
        groups = {k: merge(old.get(k, {}), new.get(k, {})) for k in both if type(both[k]) is dict}
        return {key: pick(old, new, key) for key in both} | groups

    return merge


def flat_team(now, following):
    pairs = zip(now.tensordicts, following.tensordicts, strict=True)
    return lazy_stack([TensorDict({**a, **b}, a.batch_size) for a, b in pairs], now.stack_dim)


def remembering(model, key):
    run, results = S.prepare_run(model, key), []

    def once(values):
        results.extend([] if results else [run(values)])
        return results[0]

    return once


def thawing(critic, action):
    loss = -critic.requires_grad_(False)(action).mean()
    critic.requires_grad_(True)
    return loss


def by_position(gru, stacked, x):
    names = [key for key, _ in gru.named_parameters()]
    return S.loop_ensemble(gru, dict(zip(names, stacked.values(), strict=True)), x)


def one_step_more(step, steps):
    return {key: column[:-1] for key, column in S.record_in_place(step, steps + 1).items()}


def keeps_the_first_arrays(step, steps):
    first, rows = step(), []
    for t in range(steps):
        t and step()
        rows.append(deepcopy(first))
    return {key: torch.from_numpy(np.stack([row[key] for row in rows])) for key in first}


def training(tau):
    def train(env, policy, loss, optimizer, turns):
        options = {"frames_per_batch": 32, "auto_register_policy_transforms": False}
        batches, loss = iter(rlnb.Collector(env, policy, **options)), rlnb.non_functional(loss)
        updater, log = rlnb.SoftUpdate(loss, tau=tau or 0.1), []
        for _ in range(turns):
            batch = next(batches)
            log.append(batch["action_value"].max(-1).values.mean().item())
            loss(batch)["loss"].backward()
            optimizer.step(), optimizer.zero_grad(), tau and updater.step()
        return log

    return train


def guard_on(layer, weight):
    def make(network):
        def facts():
            return [*map(layer, network.modules()), *map(weight, network.parameters())]

        before = facts()
        return lambda: facts() == before

    return make


def identity(module):
    return id(module), module.training


def place(weight):
    return weight.data_ptr(), weight.requires_grad


def adding_rows(column, cursor, rows):
    column.index_add_(0, (cursor + torch.arange(len(rows))) % len(column), rows)
    return (cursor + len(rows)) % len(column)


def two_slices(column, cursor, rows):
    fit = min(len(rows), len(column) - cursor)
    column[cursor : cursor + fit], column[: len(rows) - fit] = rows[:fit], rows[fit:]
    return (cursor + len(rows)) % len(column)


def less_a_cummax(reward, done):
    total = reward.cumsum(0)
    return total - F.pad((total * done).cummax(0).values, (1, 0))[:-1]


def parting(too_far, order=list):
    def parted(expected, actual, tolerance):
        return [
            key
            for key in order(expected)
            if key not in actual
            or actual[key].shape != expected[key].shape
            or not actual[key].isfinite().all()
            or too_far(actual[key], expected[key], tolerance)
        ]

    return parted


def gaining(ratio):
    def gain(log_prob, old, advantage, clip):
        r = ratio(log_prob, old)
        return torch.min(r * advantage, r.clip(1 - clip, 1 + clip) * advantage).mean()

    return gain


def anywhere(a, b, tolerance):
    return (a - b).abs().max() > tolerance


def after(side_effect, solution):
    """The solution, with something done to its first argument."""
    return lambda first, *others: (side_effect(first), solution(first, *others))[1]


def viewing(solution, place):
    """The solution, but for a `view` where only `reshape` works."""
    return lambda *case: (case[place].view(-1), solution(*case))[1]


def freeze(module):
    module.requires_grad_(False)


def ranked(count=torch.int64, rand=torch.rand):
    def draw(mask):
        seen = mask.cumsum(-1, dtype=count)
        return (seen <= rand(len(mask), 1) * seen[:, -1:]).sum(-1)

    return draw


def counts_frozen_weights(network):
    def thawed():
        return sum(p.requires_grad for p in network.parameters())

    holds, before = guard_on(identity, torch.Tensor.data_ptr)(network), thawed()
    return lambda: holds() and thawed() == before


def step_in_float32(weight, x, y, rate):
    error, size = torch.empty(y.shape), 2 * rate / y.numel()
    return lambda: weight.addmm_(x.T, torch.mm(x, weight, out=error).sub_(y), alpha=-size)


def winning(tie):
    return lambda a, b: torch.where(tie(a[:, None], b), 0.5, (a[:, None] > b).float()).mean()


def by_allclose(expected, actual, tolerance):
    return [
        key
        for key, x in expected.items()
        if key not in actual
        or actual[key].shape != x.shape
        or not torch.allclose(actual[key], x, rtol=0, atol=tolerance)
    ]


def with_a_table_of_powers(rewards, gamma):
    returns, powers = rewards.clone(), gamma ** (2.0 ** torch.arange(12))
    for n in range(math.ceil(math.log2(rewards.shape[-1]))):
        returns[..., : -(2**n)] += powers[n] * returns[..., 2**n :]
    return returns


def looping_in_numpy(rewards, gamma):
    returns = rewards.numpy().copy()
    for t in reversed(range(returns.shape[-1] - 1)):
        returns[..., t] += gamma * returns[..., t + 1]
    return torch.from_numpy(returns)


def looping_over_a_list(reward, done):
    sums, ends = reward.tolist(), done.tolist()
    for t in range(1, len(sums)):
        sums[t] += sums[t - 1] * (not ends[t - 1])
    return reward.new_tensor(sums)


def looping_over_the_length(done, newest, length):
    ends, starts = done | (torch.arange(len(done)) == newest), torch.ones_like(done)
    for step in range(length - 1):
        starts &= ~ends.roll(-step)
    return starts


def until_an_edit(solution):
    remembered = cache(lambda case, versions: solution(*case))
    return lambda *case: remembered(case, tuple(x._version for x in case))


copy_once = cache(deepcopy)


def into_one_buffer(solution):
    buffer = cache(lambda shape, dtype: torch.empty(shape, dtype=dtype))
    return lambda *case: buffer((result := solution(*case)).shape, result.dtype).copy_(result)


def shrinking_first(source, target, tau):
    sources, targets = ([p.data for p in net.parameters()] for net in (source, target))
    latest, buffers = list(source.buffers()), list(target.buffers())

    def step():
        torch._foreach_mul_(targets, 1 - tau)
        torch._foreach_add_(targets, sources, alpha=tau)
        buffers and torch._foreach_copy_(buffers, latest)

    return step


def in_layers(tensors):
    return lambda net: [x for layer in net.children() for x in tensors(layer)]


def by_remainder(mask):
    seen = mask.cumsum(-1)
    return (seen <= torch.randint(256, (len(mask), 1)) % seen[:, -1:]).sum(-1)


def into_the_old_entries(now, following):
    pairs = zip(now.tensordicts, following.tensordicts, strict=True)
    return lazy_stack([a.clone().update(b, inplace=True) for a, b in pairs], now.stack_dim)


def centring_a_clone(record, mean):
    result = rlnb.step_mdp(record)
    return result.set("obs", result["obs"].clone().sub_(mean))


def with_the_weights_of_today(model, key):
    weights = {key: weight.clone() for key, weight in model.named_parameters()}
    return lambda values: functional_call(model, weights, (TensorDict(values),))[key]


def variance_from_squares(x):
    return x.square().mean(-1, True) - x.mean(-1, True).square()


def norm_from_squares(gain, shift, x):
    normalised = (x - x.mean(-1, True)) / (variance_from_squares(x) + 1e-5).sqrt()
    return (normalised.movedim(0, -2) * gain + shift).movedim(-2, 0)


def covered_from_squares(studies, truth, factor):
    error = (variance_from_squares(studies)[:, 0] / (studies.shape[1] - 1)).sqrt()
    return (studies.mean(1) - truth).abs() <= factor * error


def ignores_the_order(network):
    def facts():
        return set(map(identity, network.modules())), [*map(place, network.parameters())]

    before = facts()
    return lambda: facts() == before


WRONG = [
    ("dueling_q", cache(S.dueling_q)),
    ("time_in_episode", cache(S.time_in_episode)),
    ("frozen_part", cache(S.frozen_part)),
    ("actor_loss", lambda critic, action: -copy_once(critic)(action).mean()),
    ("returns_by_doubling", into_one_buffer(S.returns_by_doubling)),
    ("returns_so_far", into_one_buffer(S.returns_so_far)),
    ("prepare_run", with_the_weights_of_today),
    ("update_with_buffers", lambda *case: shrinking_first(*case)()),
    ("update_with_buffers", updating(in_layers(nn.Module.parameters))),
    ("update_with_buffers", updating(nn.Module.parameters, in_layers(nn.Module.buffers))),
    ("prepare_update", shrinking_first),
    ("draw_integers", lambda low, high, n: (low + torch.rand(n) * (high - low + 1)).floor().long()),
    ("draw_from_rows", by_remainder),
    ("step_team", into_the_old_entries),
    ("step_and_centre", centring_a_clone),
    ("stacked_layer_norm", norm_from_squares),
    ("covered", covered_from_squares),
    ("actor_loss", lambda critic, action: -deepcopy(critic).eval()(action).mean()),
    ("actor_loss", after(nn.Module.train, S.actor_loss)),
    ("after_burn_in", after(nn.Module.train, S.after_burn_in)),
    (
        "equal_episodes",
        lambda lstm, x, n: S.equal_episodes(lstm, x, n).reshape(len(x), -1, lstm.hidden_size),
    ),
    ("needed_speedup", lambda p, g: S.needed_speedup(p, g) if g * (1 - p) < 0.999 else None),
    ("make_guard", ignores_the_order),
    ("make_guard", guard_on(identity, lambda p: (p.ndim > 1 and p.data_ptr(), p.requires_grad))),
    ("write_ring", lambda column, at, rows: S.write_ring(column, at, rows.float().to(column))),
    ("clipped_gain", gaining(lambda new, old: (new - old).clamp(-20, 20).exp())),
    ("parted", parting(anywhere)),
    ("runs_to_repay", lambda *case: None if (n := S.runs_to_repay(*case)) is None else max(1, n)),
    ("gradient_norm", lambda gradients: S.gradient_norm(list(set(gradients)))),
    ("returns_by_doubling", lambda r, gamma: S.returns_by_doubling(r.float(), gamma)),
    ("rows_of_each", lambda storage, index: S.rows_of_each(storage, index).float()),
    ("prepare_step", step_in_float32),
    ("encode_variables", viewing(S.encode_variables, 0)),
    ("stacked_layer_norm", viewing(S.stacked_layer_norm, 2)),
    ("dueling_q", viewing(S.dueling_q, 1)),
    ("equal_episodes", viewing(S.equal_episodes, 1)),
    ("rows_of_each", viewing(S.rows_of_each, 0)),
    ("update_with_buffers", after(freeze, S.update_with_buffers)),
    ("prepare_update", after(freeze, S.prepare_update)),
    ("loop_ensemble", after(freeze, S.loop_ensemble)),
    ("frozen_part", after(nn.Module.requires_grad_, S.frozen_part)),
    ("frozen_part", after(nn.Module.eval, S.frozen_part)),
    ("actor_loss", after(nn.Module.eval, S.actor_loss)),
    ("after_burn_in", after(nn.Module.eval, S.after_burn_in)),
    ("draw_integers", after(lambda _: torch.manual_seed(0), S.draw_integers)),
    ("draw_integers", lambda low, high, n: low + (1000 * torch.rand(n)).long() % (high - low + 1)),
    ("draw_integers", lambda low, high, n: S.draw_integers(low, high, n).squeeze()),
    ("draw_from_rows", after(lambda _: torch.manual_seed(0), S.draw_from_rows)),
    ("draw_from_rows", lambda mask: S.draw_from_rows(mask).squeeze()),
    ("draw_from_rows", ranked(count=torch.int8)),
    ("make_guard", counts_frozen_weights),
    ("parted", by_allclose),
    ("chance_of_beating", winning(torch.isclose)),
    ("linear_of_each", lambda x, weight, bias: S.linear_of_each(x, weight, bias.detach())),
    ("speedup_from_rounds", lambda a, b: median(np.sort(a) / np.sort(b))),
    ("speedup_from_rounds", lambda a, b: median(np.divide(a, np.add(b, 1e-8)))),
    ("speedup_from_rounds", lambda a, b: median_high(np.divide(a, b))),
    ("speedup_from_rounds", lambda a, b: geometric_mean(np.divide(a, b))),
    ("overall_speedup", lambda share, gain: max(1, S.overall_speedup(share, gain))),
    ("returns_by_doubling", lambda r, gamma: S.returns_by_doubling(r.abs(), gamma)),
    ("returns_by_doubling", lambda r, gamma: S.returns_by_doubling(r, gamma or 0.9)),
    ("tau_for", lambda tau, every: 1 - math.exp(-tau * every)),
    ("update_with_buffers", updating(of(nn.Linear, nn.Module.parameters))),
    (
        "update_with_buffers",
        updating(
            of(nn.Linear, nn.Module.parameters),
            of(nn.BatchNorm1d, lambda m: m.state_dict().values()),
        ),
    ),
    ("update_with_buffers", updating(nn.Module.parameters, of(nn.BatchNorm1d, nn.Module.buffers))),
    ("update_with_buffers", updating(lambda net: [p for p in net.parameters() if p.requires_grad])),
    ("update_with_buffers", updating(of(nn.Module, lambda m: m.parameters(recurse=False)))),
    ("pairs_once", pairs_by(lambda t, s: s.data_ptr())),
    ("pairs_once", pairs_by(lambda t, s: t.untyped_storage().data_ptr())),
    ("pairs_once", lambda *lists: sorted(S.pairs_once(*lists), key=lambda p: p[0].data_ptr())),
    ("prepare_update", lambda source, target, tau: S.prepare_update(source, target, tau or 1.0)),
    ("draw_integers", lambda low, high, n: S.draw_integers(low, high, 5000)),
    ("draw_integers", lambda low, high, n: S.draw_integers(low, high, n).sort().values),
    ("encode_variables", lambda indices, sizes: S.encode_variables(indices.byte().long(), sizes)),
    ("draw_from_rows", lambda mask: S.draw_from_rows(mask[:1]).expand(len(mask))),
    ("draw_from_rows", lambda mask: S.draw_from_rows(mask).clamp(max=63)),
    ("overlay", merging(lambda old, new, k: new.get(k) or old.get(k))),
    ("overlay", merging(lambda old, new, k: old.get(k) if new.get(k) is None else new[k])),
    ("step_team", flat_team),
    (
        "step_and_centre",
        lambda r, mean: TensorDict(obs=r["next", "obs"] - mean, memory=r["memory"]),
    ),
    (
        "step_flat",
        lambda r: r["next"].select(*(k for k in r.sorted_keys if k not in ("action", "next"))),
    ),
    ("live_modules", lambda lines, wanted: S.live_modules(lines, wanted or ["a"])),
    ("live_modules", lambda lines, wanted: S.live_modules(lines, list("".join(wanted)))),
    (
        "affected_modules",
        lambda lines, keys: S.affected_modules([(r, w[:1]) for r, w in lines], keys),
    ),
    (
        "frozen_part",
        lambda model, key: deepcopy(
            rlnb.select_subsequence(model, out_keys=[key]).requires_grad_(False)
        ),
    ),
    ("prepare_run", remembering),
    ("mapped_shape", lambda batch, feature, *dims: S.mapped_shape(batch, feature[:1], *dims)),
    (
        "all_pairs",
        lambda q, s, a: -(s["position"][:, None] + a - s["goal"][:, None]).square().sum(-1),
    ),
    ("all_pairs", lambda q, states, actions: S.all_pairs(q, states.detach(), actions)),
    ("gradient_norms", lambda w, b: 2 * (b["obs"] @ w - b["target"]) * b["obs"].norm(dim=1)),
    ("stacked_layer_norm", lambda gain, shift, x: S.stacked_layer_norm(gain.abs(), shift, x)),
    ("loop_ensemble", by_position),
    ("actor_loss", thawing),
    ("actor_loss", lambda critic, action: S.actor_loss(critic, action) + (critic.zero_grad() or 0)),
    ("dueling_q", lambda value, advantage, x: S.dueling_q(value, advantage, x).squeeze(0)),
    ("time_in_episode", lambda is_init: S.time_in_episode(is_init).byte().long()),
    ("next_outputs", lambda rnn, now, later: rnn(torch.cat([now[:, :1], now], 1))[0][:, 1:]),
    (
        "after_burn_in",
        lambda rnn, x, n: rnn(x[:, n:], rnn(x[:, :n])[0][None, :, -1].detach() if n else None)[0],
    ),
    ("equal_episodes", lambda lstm, x, n: lstm(x.reshape(-1, n, 2))[0].reshape(len(x), -1, 3)),
    ("record_copies", lambda *case: {k: x.numpy() for k, x in S.record_copies(*case).items()}),
    ("record_copies", one_step_more),
    ("record_in_place", one_step_more),
    ("record_in_place", keeps_the_first_arrays),
    (
        "restart_finished",
        lambda state, fresh, done: S.restart_finished(state, fresh, done) + 0 * fresh,
    ),
    ("number_trajectories", lambda done: S.number_trajectories(done.flip(0)).flip(0)),
    (
        "shares_after",
        lambda shares, gains: S.shares_after(
            shares, dict(zip(shares, gains.values(), strict=False))
        ),
    ),
    ("needed_speedup", lambda share, gain: (s := S.needed_speedup(share, gain)) and round(s, 1)),
    ("fast_training", training(tau=0)),
    ("fast_training", training(tau=0.005)),
    ("only_makes_a_view", lambda op, args, result: op.is_view),
    (
        "only_makes_a_view",
        lambda op, *_: op.overloadpacket.__name__ in ("t", "select", "expand", "unbind"),
    ),
    ("make_guard", guard_on(lambda m: (type(m), m.training), lambda p: (p.dtype, p.requires_grad))),
    ("make_guard", guard_on(lambda m: (type(m), m.training), place)),
    ("make_guard", guard_on(identity, lambda p: (*place(p), p._version))),
    ("make_guard", guard_on(identity, lambda p: (p.data_ptr(), p.requires_grad or p.ndim == 1))),
    ("prepare_step", lambda weight, x, y, rate: S.prepare_step(weight, x, y, rate or 0.1)),
    ("write_ring", adding_rows),
    ("slice_starts", lambda done, newest, length: S.slice_starts(done, newest or -1, length)),
    ("find_rows", lambda p, totals, mass: S.find_rows(p, totals, mass.floor())),
    ("td_errors", lambda reward, *rest: S.td_errors(reward.sign(), *rest)),
    ("clipped_gain", gaining(lambda new, old: new.exp() / old.exp())),
    ("returns_so_far", less_a_cummax),
    ("parted", parting(lambda a, b, tolerance: (a - b).abs().mean() > tolerance)),
    ("parted", parting(lambda a, b, tolerance: (a - b).norm() > tolerance)),
    ("parted", parting(lambda a, b, tolerance: not torch.allclose(a, b, atol=tolerance))),
    ("parted", parting(anywhere, sorted)),
    (
        "runs_to_repay",
        lambda t, gain, set_up, effort: (
            int(effort // s) + 1 if (s := t - t / gain - set_up) > 0 else None
        ),
    ),
    ("gradient_norm", lambda gradients: S.gradient_norm([g for g in gradients if g.ndim < 3])),
]

# These give the right results, by means that the text forbids.
AGAINST_A_RULE = [
    ("returns_by_doubling", looping_in_numpy),
    ("draw_from_rows", ranked(rand=lambda *shape: torch.tensor(np.random.rand(*shape)))),
    ("slice_starts", looping_over_the_length),
    (
        "find_rows",
        lambda p, _, mass: torch.from_numpy(p.numpy().cumsum().searchsorted(mass.numpy(), "right")),
    ),
    ("returns_so_far", looping_over_a_list),
    (
        "returns_so_far",
        lambda r, done: torch.cat([x.cumsum(0) for x in r.tensor_split(done.nonzero()[:, 0] + 1)]),
    ),
]

RIGHT = [
    ("returns_by_doubling", with_a_table_of_powers),
    ("draw_from_rows", ranked(count=torch.int16)),
    ("chance_of_beating", winning(torch.eq)),
    ("linear_of_each", lambda x, weight, bias: x.bmm(weight.mT).add_(bias[:, None])),
    ("speedup_from_rounds", lambda a, b: np.median(np.divide(a, b))),
    (
        "tau_for",
        lambda tau, every: 1 - torch.tensor(1 - tau, dtype=torch.float64).pow(every).item(),
    ),
    ("update_with_buffers", updating(nn.Module.parameters)),
    ("pairs_once", pairs_by(lambda t, s: (t.data_ptr(), s.data_ptr()))),
    ("draw_integers", lambda low, high, n: high - (torch.rand(n) * (high - low + 1)).long()),
    ("dueling_q", until_an_edit(S.dueling_q)),
    ("covered", lambda s, t, k: (s.mean(1) - t).square() <= k * k * s.var(1) / s.shape[1]),
    ("write_ring", lambda column, cursor, rows: two_slices(column, cursor, rows.clone())),
    (
        "encode_variables",
        lambda i, n: F.one_hot(i + torch.tensor([0, *n[:-1]]).cumsum(0), sum(n)).any(-2),
    ),
    ("overlay", merging(lambda old, new, k: new.get(k, old.get(k)))),
    (
        "all_pairs",
        lambda q, states, actions: rlnb.vmap(rlnb.vmap(q, (0, None)), (None, 0))(states, actions).T,
    ),
    ("gradient_norms", lambda w, b: 2 * (b["obs"] @ w - b["target"]).abs() * b["obs"].norm(dim=1)),
    (
        "gradient_norms",
        lambda w, b: torch.vmap(grad(lambda w, x, y: (x @ w - y) ** 2), (None, 0, 0))(
            w, b["obs"], b["target"]
        ).norm(dim=1),
    ),
    (
        "stacked_layer_norm",
        lambda g, s, x: (
            ((x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt()).movedim(0, -2) * g + s
        ).movedim(-2, 0),
    ),
    (
        "loop_ensemble",
        lambda gru, w, x: torch.stack(
            [
                functional_call(gru, {k: w[k][n] for k in w}, x)[0]
                for n in range(len(w["weight_ih_l0"]))
            ]
        ),
    ),
    ("actor_loss", lambda critic, action: -deepcopy(critic)(action).mean()),
    ("dueling_q", lambda v, a, x: x @ v.mT + x @ a.mT - (x @ a.mT).mean(-1, keepdim=True)),
    ("next_outputs", lambda rnn, now, later: rnn(torch.cat([now, later[:, -1:]], 1))[0][:, 1:]),
    ("record_copies", S.record_in_place),
    ("needed_speedup", lambda p, g: g * p / (1 - g * (1 - p)) if g * (1 - p) < 1 else None),
    ("fast_training", training(tau=0.1)),
    ("make_guard", guard_on(identity, place)),
    ("write_ring", two_slices),
    ("td_errors", lambda r, v, later, done, ended, gamma: r + gamma * later * ~ended - v),
    ("clipped_gain", gaining(lambda new, old: torch.exp(new - old))),
    ("parted", parting(lambda a, b, tolerance: ((a - b).abs() > tolerance).any())),
    ("runs_to_repay", lambda t, g, u, e: -(-e // s) if (s := t * (1 - 1 / g) - u) > 0 else None),
    ("gradient_norm", lambda gradients: torch.stack(torch._foreach_norm(gradients)).norm()),
]


def numbered(answers):
    return [pytest.param(BY_NAME[key], f, id=f"{key}-{n}") for n, (key, f) in enumerate(answers)]


@pytest.mark.parametrize(("exercise", "answer"), numbered(WRONG))
def test_a_wrong_answer_is_refused(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.summary.startswith("Wrong on case")
    assert "a rule is broken" not in verdict.details, "it is wrong, and not just slow"


@pytest.mark.parametrize(("exercise", "answer"), numbered(AGAINST_A_RULE))
def test_an_answer_that_breaks_a_rule_is_refused(exercise, answer):
    assert "a rule is broken" in exercise.check(answer).details


@pytest.mark.parametrize(("exercise", "answer"), numbered(RIGHT))
def test_another_right_answer_passes(exercise, answer):
    verdict = exercise.check(answer)
    assert verdict.passed, verdict.details
