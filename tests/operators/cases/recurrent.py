import numpy as np

from opwire import bfloat16, float32, int32, kdnn, torch_npu
from tests.operators.table import OpCase, Raises, Sample, normal, through_torch, uniform, values

FIRST_ORDER = "only first derivatives exist, which tests/vendor/test_recurrent.py checks"
PLAIN = (True, 1, 0.0, True, False, False)
UNUSED = values([0], int32)


def weights(*shape):
    return uniform(-0.4, 0.4, *shape)


def lstm_by_torch(x, weight, bias, mask, h, c, *flags):
    import torch  # noqa: PLC0415

    masked, backwards = flags[-2:]
    (steps, batch, width), hidden = x.shape, h.shape[-1]
    h, c = h.reshape(batch, hidden), c.reshape(batch, hidden)
    if masked and mask.ndim == 1:
        mask = (torch.arange(steps)[:, None] < mask)[..., None]
    rows = [None] * steps
    for t in reversed(range(steps)) if backwards else range(steps):
        i, f, j, o = (torch.cat([x[t], h], 1) @ weight + bias).chunk(4, 1)
        new = torch.lstm_cell(x[t], (h, c), weight[:width].T, weight[width:].T, bias, 0 * bias)
        live = mask[t] != 0 if masked else torch.tensor(True)
        h, c = torch.where(live, new[0], h), torch.where(live, new[1], c)
        rows[t] = [h * live, h, c, i.sigmoid(), j.tanh(), f.sigmoid(), o.sigmoid(), c.tanh()]
    return [torch.stack(column) for column in zip(*rows, strict=True)]


def gru_by_torch(x, h, weight_input, weight_hidden, bias_input, bias_hidden, *_):
    import torch  # noqa: PLC0415

    h = h.reshape(1, x.shape[1], -1)
    parameters = [weight_input.T, weight_hidden.T, bias_input, bias_hidden]
    y, _ = torch.gru(x, h, parameters, True, 1, 0.0, False, False, False)
    a = (x @ weight_input + bias_input).chunk(3, -1)
    b = (torch.cat([h, y[:-1]]) @ weight_hidden + bias_hidden).chunk(3, -1)
    r, z = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    return y, y, z, r, (a[2] + r * b[2]).tanh(), b[2]


def rnn_by_torch(x, w, u, bias, h0, c0=None, *, cell_kind, direction, activation="tanh", alpha=0.0):
    import torch  # noqa: PLC0415

    function = {"tanh": torch.tanh, "logistic": torch.sigmoid}.get(
        activation, torch.nn.LeakyReLU(alpha)
    )

    def step(x, h, c, w, u, b):
        a, q = torch.einsum("nc,cgh->gnh", x, w), torch.einsum("nc,cgh->gnh", h, u)
        z = a + q + b[: len(a), None]
        if cell_kind == "vanilla_rnn":
            return function(z[0]), c
        if cell_kind == "lstm":
            return torch.lstm_cell(
                x, (h, c), w.flatten(1).T, u.flatten(1).T, *[b.flatten() / 2] * 2
            )
        update, reset = z[:2].sigmoid()
        inner = (reset * h) @ u[:, 2] if cell_kind == "gru" else reset * (q[2] + b[3])
        return torch.lerp((a[2] + inner + b[2]).tanh(), h, update), c

    c0 = h0 if c0 is None else c0
    tops, last_h, last_c = [], torch.empty_like(h0), torch.empty_like(h0)
    for d in range(w.shape[1]):
        sequence = list(x)
        for layer in range(len(w)):
            h, c = h0[layer, d], c0[layer, d]
            for t in range(len(x))[:: -1 if d or direction == "right2left" else 1]:
                h, c = step(sequence[t], h, c, w[layer, d], u[layer, d], bias[layer, d])
                sequence[t] = h
            last_h[layer, d], last_c[layer, d] = h, c
        tops.append(torch.stack(sequence))
    top = sum(tops) if direction == "bidirectional_sum" else torch.cat(tops, -1)
    return (top, last_h, last_c)[: 3 if cell_kind == "lstm" else 2]


def rnn_backward_by_torch(*tensors, **options):
    import torch  # noqa: PLC0415

    inputs, diffs = ([x for x in part if x is not None] for part in (tensors[:6], tensors[6:]))
    outputs = rnn_by_torch(*[x.requires_grad_() for x in inputs], **options)
    return torch.autograd.grad(outputs, inputs, diffs)


def lstm(steps=3, batch=2, width=4, hidden=5, mask=None, direction=False, flags=PLAIN):
    parameters = weights(width + hidden, 4 * hidden), weights(4 * hidden)
    states = normal(1, batch, hidden), normal(batch, hidden)
    x = normal(steps, batch, width)
    return Sample(x, *parameters, mask or UNUSED, *states, *flags, mask is not None, direction)


def gru(steps=3, batch=2, width=4, hidden=5, rows=None):
    matrices = weights(width, 3 * hidden), weights(rows or hidden, 3 * hidden)
    biases = weights(3 * hidden), weights(3 * hidden)
    x, h = normal(steps, batch, width), normal(1, batch, hidden)
    return Sample(x, h, *matrices, *biases, UNUSED, *PLAIN)


def rnn(cell_kind, direction, layers=1, width=5, *, backward=False, **options):
    gates = {"vanilla_rnn": 1, "lstm": 4}.get(cell_kind, 3)
    stacks = layers, 1 + direction.startswith("bi")
    states = [normal(*stacks, 2, 5), normal(*stacks, 2, 5) if cell_kind == "lstm" else None]
    tensors = [
        normal(3, 2, width),
        weights(*stacks, width, gates, 5),
        weights(*stacks, 5, gates, 5),
    ]
    tensors += [weights(*stacks, gates + (cell_kind == "lbr_gru"), 5), *states]
    if backward:
        tensors += [normal(3, 2, 10 if direction.endswith("concat") else 5), *states]
    return Sample(*tensors, cell_kind=cell_kind, direction=direction, **options)


def networks(**options):
    return [
        rnn("vanilla_rnn", "left2right", width=3, **options),
        rnn("vanilla_rnn", "right2left", 2, activation="logistic", **options),
        rnn("vanilla_rnn", "bidirectional_sum", activation="relu", alpha=-0.5, **options),
        rnn("lstm", "bidirectional_concat", 2, **options),
        rnn("gru", "bidirectional_sum", 2, **options),
        rnn("lbr_gru", "bidirectional_concat", width=7, **options),
    ]


def with_argument(sample, place, value):
    return Sample(*sample.args[:place], value, *sample.args[place + 1 :], **sample.kwargs)


UNIT_MASK = values(np.arange(30).reshape(3, 2, 5) % 3 > 0, int32)
GRU = rnn("gru", "left2right")

CASES = [
    OpCase(
        torch_npu.npu_lstm,
        through_torch(lstm_by_torch),
        [lstm(), lstm(direction=True), lstm(mask=UNIT_MASK), lstm(2, 7, 3, 18)],
        errors=[
            Raises(ValueError, "num_layers is 2", lstm(flags=(True, 2, 0.0, True, False, False))),
            Raises(ValueError, "dropout is 0.5", lstm(flags=(True, 1, 0.5, True, False, False))),
            Raises(ValueError, "weight has shape", with_argument(lstm(), 1, weights(8, 20))),
            Raises(ValueError, "seq_mask has shape", lstm(mask=values([1, 2, 3], int32))),
            Raises(TypeError, "input has dtype int32", lstm(), int32),
        ],
        no_grad=FIRST_ORDER,
    ),
    OpCase(
        torch_npu.npu_gru,
        through_torch(gru_by_torch),
        [gru(), gru(2, 7, 3, 18)],
        errors=[Raises(ValueError, "weight_hidden has shape", gru(rows=4))],
        no_grad=FIRST_ORDER,
    ),
    OpCase(
        kdnn.rnn,
        through_torch(rnn_by_torch),
        networks(),
        errors=[
            Raises(ValueError, "cell_kind is 'mgu'", rnn("mgu", "left2right")),
            Raises(ValueError, "direction is 'up'", rnn("gru", "up")),
            Raises(ValueError, "src_layer has 3 channels", rnn("gru", "left2right", 2, 3)),
            Raises(ValueError, "src_iter_c is given", with_argument(GRU, 5, normal(1, 1, 2, 5))),
            Raises(ValueError, "every extent", with_argument(GRU, 0, normal(0, 2, 5))),
            Raises(ValueError, "bias has shape", with_argument(GRU, 3, normal(1, 1, 4, 5))),
            Raises(TypeError, "src_layer has dtype int32", GRU, int32),
        ],
        dtypes=(float32, bfloat16),
        no_grad=FIRST_ORDER,
    ),
    OpCase(
        kdnn.rnn_backward,
        through_torch(rnn_backward_by_torch),
        networks(backward=True),
        errors=[Raises(ValueError, "diff_dst_layer has", with_argument(GRU, 6, normal(3, 2, 4)))],
        dtypes=(float32, bfloat16),
        no_grad=FIRST_ORDER,
    ),
]
