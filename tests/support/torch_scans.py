"""The recurrences as plain loops in torch, which return `(y, new_state)` and leave their gradients to autograd."""

import torch


def _recurrence(step, *names):
    def loop(*, state, seqs=None, **given):
        inputs = torch.broadcast_tensors(*(given[name] for name in names))
        shape, entries = inputs[0].shape, list(state)
        slots = [slot for slot in range(shape[0]) for _ in range(shape[1])] if seqs is None else _slots(seqs)
        rows, results = [x.flatten(0, 1) if seqs is None else x for x in inputs], []
        for slot, *token in zip(slots, *rows):
            y, entries[slot] = step(entries[slot], *token)
            results.append(y)
        return torch.stack(results).reshape(shape), torch.stack(entries)

    return loop


def _slots(seqs):
    return [slot for slot, length in zip(seqs.slots, seqs.lengths) for _ in range(length)]


def _v4(entry, r, k, v, w, u):
    def with_token(past, now):
        peak = torch.maximum(past, now)
        old, new = (past - peak).exp(), (now - peak).exp()
        return torch.stack([old * entry[0] + new * v, old * entry[1] + new, peak])

    num, den, _ = with_token(entry[2], u + k)
    return r.sigmoid() * num / den, with_token(entry[2] + w, k)


def _v6(entry, r, k, v, w, u):
    added = torch.einsum("hi,hj->hij", k, v)
    return torch.einsum("hi,hij->hj", r, entry + u[..., None] * added), w.exp()[..., None] * entry + added


def _v7(entry, r, k, v, w, a, b):
    entry = (w.exp().diag_embed() + torch.einsum("hi,hk->hik", b, a)) @ entry + torch.einsum("hi,hj->hij", k, v)
    return torch.einsum("hi,hij->hj", r, entry), entry


def time_mix_v4(**given):
    y, state = _recurrence(_v4, "r", "k", "v", "log_decay", "first")(**given)
    return y, state.detach()


token_shift = _recurrence(lambda previous, x, mix: (torch.lerp(previous, x, mix), x), "x", "mix")
time_mix_v5 = time_mix_v6 = _recurrence(_v6, "r", "k", "v", "log_decay", "first")
time_mix_v7 = _recurrence(_v7, "r", "k", "v", "log_decay", "a", "b")
