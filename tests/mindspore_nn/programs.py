"""Small programs whose results `recorded.json` has from real MindSpore 2.10.

Run this file in an environment that has MindSpore to record them again. It needs nothing of opwire.
"""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np

RECORDED = Path(__file__).with_name("recorded.json")

# Each is a cell and its inputs. `r` draws normal values, `u` ones in (0, 1) and `i` integers.
LAYERS = """
Dense(4, 3, activation="relu") <- r(2, 5, 4)
Conv1d(2, 4, 3, 2, has_bias=True) <- r(2, 2, 8)
Conv1d(2, 4, 3, pad_mode="pad", padding=2, dilation=2) <- r(2, 2, 8)
Conv2d(4, 6, (3, 2), 2, group=2, has_bias=True) <- r(2, 4, 8, 7)
Conv2d(2, 3, 3, pad_mode="pad", padding=(0, 1, 2, 1), dilation=2) <- r(2, 2, 8, 7)
Conv3d(2, 3, 2, (1, 2, 1), has_bias=True) <- r(1, 2, 4, 5, 3)
Conv1dTranspose(2, 3, 4, 2, "pad", 1) <- r(2, 2, 5)
Conv2dTranspose(2, 3, 3, 2, has_bias=True) <- r(2, 2, 4, 3)
Conv2dTranspose(2, 3, (2, 5), 3) <- r(2, 2, 4, 3)
Conv2dTranspose(2, 3, (2, 4), 3, "valid") <- r(2, 2, 4, 3)
Conv2dTranspose(2, 3, 3, 2, "pad", 1, output_padding=1) <- r(2, 2, 4, 3)
Conv3dTranspose(2, 3, 3, 2, "pad", 1, output_padding=1) <- r(1, 2, 3, 3, 2)
Conv2dBnAct(2, 3, 3, has_bn=True, activation="leakyrelu") <- r(2, 2, 4, 4)
DenseBnAct(4, 3, has_bn=True, activation="tanh") <- r(5, 4)
Embedding(5, 3, padding_idx=0) <- i(5, 2, 4)
EmbeddingLookup(5, 3, "normal", "DEVICE", sparse=False) <- i(5, 2, 4)
BatchNorm1d(3) <- r(4, 3, 2)
BatchNorm1d(3).set_train() <- r(4, 3)
BatchNorm2d(3, momentum=0.7, affine=False).set_train() <- r(2, 3, 2, 2)
BatchNorm3d(3).set_train() <- r(2, 3, 2, 2, 2)
LayerNorm((4,)) <- r(2, 3, 4)
LayerNorm((4,), 1, 2) <- r(2, 3, 4)
GroupNorm(2, 4) <- r(2, 4, 3, 3)
MaxPool1d(3, 2, "same") <- r(2, 2, 8)
MaxPool2d(3, 2, "same") <- r(1, 2, 8, 7)
MaxPool2d(3, 2, "pad", 1, return_indices=True, ceil_mode=True) <- r(1, 2, 8, 7)
MaxPool3d(2, 2) <- r(1, 2, 4, 5, 4)
AvgPool1d(3, 2) <- r(2, 2, 8)
AvgPool2d(3, 2, "same") <- r(1, 2, 8, 7)
AvgPool2d(3, 2, "pad", 1) <- r(1, 2, 8, 7)
AvgPool2d(3, 2, "pad", 1, divisor_override=2) <- r(1, 2, 7, 7)
AdaptiveAvgPool2d((3, 2)) <- r(1, 2, 8, 7)
AdaptiveMaxPool2d(2) <- r(1, 2, 5, 7)
LSTM(3, 4, 2, bidirectional=True, batch_first=True) <- r(2, 5, 3)
LSTM(3, 4) <- r(5, 2, 3), (r(1, 2, 4), r(1, 2, 4))
GRU(3, 4, 2, bidirectional=True) <- r(5, 2, 3), r(4, 2, 4), Tensor([3, 5], ms.int32)
RNN(3, 4, nonlinearity="relu", has_bias=False) <- r(5, 2, 3)
LSTMCell(3, 4) <- r(2, 3), (r(2, 4), r(2, 4))
GRUCell(3, 4) <- r(2, 3), r(2, 4)
MultiheadAttention(4, 2, add_bias_kv=True, kdim=3) <- r(3, 2, 4), r(5, 2, 3), r(5, 2, 4)
MultiheadAttention(4, 2, batch_first=True) <- r(2, 3, 4), r(2, 5, 4), r(2, 5, 4), r(2, 5) > 1
Transformer(4, 2, 1, 2, 8, activation="gelu") <- r(3, 2, 4), r(5, 2, 4), r(3, 3)
SequentialCell([nn.Dense(3, 4), nn.PReLU(4), nn.SequentialCell(nn.Dense(4, 2))]) <- r(2, 3)
Flatten() <- r(2, 3, 4)
Unflatten(1, (2, 3)) <- r(2, 6)
Pad(((1, 0), (2, 1)), "SYMMETRIC") <- r(3, 4)
ConstantPad2d((1, 2, 0, 1), 0.5) <- r(1, 2, 3, 4)
ReflectionPad2d(1) <- r(1, 2, 3, 4)
ZeroPad2d((1, 0, 2, 1)) <- r(1, 2, 3, 4)
PixelShuffle(2) <- r(1, 8, 2, 3)
PixelUnshuffle(2) <- r(1, 2, 4, 6)
ChannelShuffle(2) <- r(1, 6, 2, 2)
Upsample((5, 7), mode="bilinear") <- r(1, 2, 3, 4)
OneHot(1, 4, 0.9, 0.1) <- i(4, 2, 3)
ClipByNorm() <- r(3, 4), Tensor([1.5])
MatMul(False, True) <- r(2, 3, 4), r(5, 4)
BCELoss(u(3, 4)) <- u(3, 4), u(3, 4)
BCEWithLogitsLoss("sum", pos_weight=u(4)) <- r(3, 4), u(3, 4)
CosineEmbeddingLoss(0.1) <- r(3, 4), r(3, 4), Tensor([1, -1, -1], ms.int32)
CrossEntropyLoss(u(4), 1) <- r(6, 4), i(4, 6)
CrossEntropyLoss(label_smoothing=0.1) <- r(6, 4), i(4, 6)
CrossEntropyLoss() <- r(6, 4), u(6, 4)
NLLLoss() <- r(6, 4), i(4, 6)
FocalLoss(u(3)) <- r(4, 3), i(3, 4, 1)
FocalLoss() <- r(4, 3), u(4, 3)
HingeEmbeddingLoss() <- r(3), Tensor([1.0, -1.0, -1.0])
MarginRankingLoss(0.5) <- r(3), r(3), Tensor([1.0, -1.0, -1.0])
MSELoss("none") <- r(3, 4), r(4)
SmoothL1Loss(0.5, "mean") <- r(3, 4), r(3, 4)
SoftmaxCrossEntropyWithLogits() <- r(3, 4), ops.softmax(r(3, 4))
SoftmaxCrossEntropyWithLogits(True, "mean") <- r(3, 4), i(4, 3)
SoftmaxCrossEntropyWithLogits(True, "sum") <- r(3, 4), i(4, 3)
""".strip().splitlines()
LAYERS += [
    f"{name}() <- 3 * r(3, 4)"
    for name in re.findall(
        r"\w+",
        """CELU ELU FastGelu GELU GLU HShrink HSigmoid HSwish Hardtanh LeakyReLU LogSigmoid
        LogSoftmax Mish ReLU ReLU6 SiLU Sigmoid SoftShrink Softmax Softmin Softsign Tanh""",
    )
]
LAYERS += [
    f"{name}Loss() <- r(3, 4), u(3, 4)"
    for name in ("Dice", "Huber", "KLDiv", "L1", "MultiLabelSoftMargin", "RMSE")
]
# `ps` are a network's parameters, and `groups` the same with settings of their own.
OPTIMIZERS = """
Momentum(ps, 0.1, 0.9, 0.1, 4.0)
Momentum(groups, [0.1, 0.2, 0.05, 0.1], 0.9)
SGD(ps, 0.1, weight_decay=0.1)
SGD(ps, 0.1, dampening=0.5)
SGD(groups, 0.1, 0.9, 0.2)
Adam(ps, 0.1, weight_decay=0.1)
Adam(ps, nn.WarmUpLR(0.1, 3), use_nesterov=True)
Adam(groups, 0.1, use_amsgrad=True)
AdamWeightDecay(ps, nn.PolynomialDecayLR(0.1, 0.01, 2, 0.5, True), weight_decay=0.1)
AdamWeightDecay(groups, nn.CosineDecayLR(0.01, 0.1, 3))
AdaMax(ps, nn.ExponentialDecayLR(0.1, 0.5, 2, True))
RMSProp(ps, nn.InverseDecayLR(0.1, 0.5, 2), momentum=0.5)
RMSProp(ps, nn.NaturalExpDecayLR(0.1, 0.5, 2), centered=True)
Adagrad(ps, learning_rate=0.1)
Adadelta(ps)
FTRL(ps, learning_rate=0.1, l2=0.1)
""".strip().splitlines()
EXPRESSIONS = """
nn.piecewise_constant_lr([2, 5], [0.1, 0.01])
nn.exponential_decay_lr(0.1, 0.9, 9, 2, 2, True)
nn.natural_exp_decay_lr(0.1, 0.9, 9, 2, 2, True)
nn.inverse_decay_lr(0.1, 0.9, 9, 2, 2)
nn.cosine_decay_lr(0.01, 0.1, 9, 2, 3)
nn.polynomial_decay_lr(0.1, 0.01, 9, 2, 2, 0.5, True)
nn.warmup_lr(0.1, 9, 2, 3)
[nn.get_metric_fn(x)(r(9, 3), i(3, 9)) for x in ("acc", "precision", "recall", "F1")]
[nn.TopKCategoricalAccuracy(2)(r(9, 4), i(4, 9)), nn.Loss()(r(3)), nn.MSE()(r(4, 2), r(4, 2))]
[nn.ConfusionMatrix(3, "target")(r(9, 3), i(3, 9)), nn.Perplexity()(u(4, 3), i(3, 4))]
nn.Recall("multilabel")(i(2, 5, 3), i(2, 5, 3))
ops.GradOperation(get_all=True, sens_param=True)(ops.mul)(r(3), r(3), r(3))
ops.GradOperation(True, True)(d := filled(nn.Dense(2, 2)), d.trainable_params())(r(1, 2))
ms.grad(d := filled(nn.Dense(2, 2)), None, d.bias)(r(1, 2))
ms.grad(d := filled(nn.Dense(2, 2)), 0, [d.bias], return_ids=True)(r(1, 2))
ms.grad(d := filled(nn.BatchNorm1d(2, affine=False)), None, [d.gamma])(r(3, 2))
""".strip().splitlines()


def summary(value):
    """A tensor as its shape and two weighted sums, and anything else as it is."""
    if isinstance(value, dict):
        return {key: summary(x) for key, x in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(summary, value))
    if isinstance(value, str) or value is None:
        return value
    array = np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value, np.float64)
    sums = np.cos(np.arange(2 * array.size)).reshape(2, -1) @ array.ravel()
    return " ".join([str(array.shape).replace(" ", ""), *(f"{x:.6g}" for x in sums)])


def scope(ms):
    draw = np.random.RandomState(0)

    def r(*shape):
        return ms.Tensor(draw.standard_normal(shape).astype(np.float32))

    def u(*shape):
        return ms.Tensor(draw.uniform(0.1, 0.9, shape).astype(np.float32))

    def i(count, *shape):
        return ms.Tensor(draw.randint(0, count, shape).astype(np.int32))

    def filled(cell):
        for x in cell.get_parameters():
            x.set_data(u(*x.shape) if "variance" in x.name else r(*x.shape) / 2)
        return cell

    return {"nn": ms.nn, "ops": ms.ops, "Tensor": ms.Tensor, **locals()}


def layer(source, ms):
    names = scope(ms)
    made, given = source.split(" <- ")
    cell, inputs = names["filled"](eval(f"nn.{made}", names)), eval(f"({given},)", names)

    def weighted(*inputs):
        first = output = cell(*inputs)
        while isinstance(first, tuple):
            first = first[0]
        return (first * names["r"](*first.shape)).sum(), output

    position = 0 if inputs[0].dtype == ms.float32 else None
    weights = cell.trainable_params() or None
    if position is None and weights is None:
        return cell(*inputs)
    (_, output), gradients = ms.value_and_grad(weighted, position, weights, True)(*inputs)
    return output, gradients, dict(cell.parameters_dict())


def optimizer(source, ms):
    names, nn = scope(ms), ms.nn
    network = names["filled"](nn.SequentialCell(nn.Dense(3, 4), nn.GroupNorm(1, 4)))
    ps = network.trainable_params()
    first = {"params": ps[2:], "lr": 0.05, "weight_decay": 0.2}
    groups = [first, {"params": ps[:2]}, {"order_params": ps}]
    made = eval(f"nn.{source}", names | {"ps": ps, "groups": groups})
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), made)
    losses = [step(names["r"](5, 3), names["r"](5, 4)).asnumpy() for _ in range(4)]
    return np.array(losses), dict(step.parameters_dict())


def expression(source, ms):
    return eval(source, scope(ms))


def names_in_containers(ms):
    nn = ms.nn

    class Net(nn.Cell):
        def __init__(self):
            super().__init__()
            self.scale = ms.Parameter(ms.Tensor([1.0]), name="given")
            self.plain = ms.Parameter(ms.Tensor([1.0]))
            self.layers = nn.CellList([nn.Dense(1, 1, has_bias=False)])
            self.layers.append(nn.BatchNorm1d(1))
            self.layers.insert(0, nn.PReLU())
            self.late = nn.CellList()
            self.late.append(nn.Dense(1, 1))
            self.nested = nn.CellList()
            for _ in range(3):
                self.nested.append(nn.SequentialCell(nn.Dense(1, 1, has_bias=False)))
            self.named = nn.CellDict({"a": nn.Dense(1, 1, has_bias=False)})

    net = Net()
    alone = [x.name for x in net.get_parameters()]
    return alone, list(nn.SequentialCell(net).parameters_dict())


def hand_written_step(ms):
    """The network runs once in each step, as its moving statistics show."""
    names, nn = scope(ms), ms.nn
    network = nn.WithLossCell(names["filled"](nn.BatchNorm1d(3)), nn.MSELoss())

    class Step(nn.TrainOneStepCell):
        def construct(self, *inputs):
            loss = self.network(*inputs)
            self.optimizer(self.grad(self.network, self.weights)(*inputs, ms.Tensor(2.0)))
            return loss

    step = Step(network, nn.Momentum(network.trainable_params(), 0.1, 0.9)).set_train()
    losses = [step(names["r"](4, 3), names["r"](4, 3)) for _ in range(3)]
    return losses, dict(network.parameters_dict())


def bprop_and_hooks(ms):
    names, nn, seen = scope(ms), ms.nn, []

    class Rounded(nn.Cell):
        def construct(self, x):
            return ms.ops.floor(x)

        def bprop(self, x, out, dout):
            return (dout * (x + out),)

    def backward(cell, grad_input, grad_output):
        seen.append((grad_input, grad_output))
        return (grad_input[0] * 3,)

    network = names["filled"](nn.SequentialCell(nn.Dense(2, 2), Rounded(), nn.Dense(2, 3)))
    network[0].register_forward_pre_hook(lambda cell, inputs: inputs[0] * 5)
    network[0].register_forward_hook(lambda cell, inputs, output: output + 1).remove()
    network[2].register_forward_hook(lambda cell, inputs, output: output * output)
    network[2].register_backward_hook(backward)
    return ms.grad(network, 0, network.trainable_params())(names["r"](4, 2)), seen


PROGRAMS = {
    **{source: partial(layer, source) for source in LAYERS},
    **{source: partial(optimizer, source) for source in OPTIMIZERS},
    **{source: partial(expression, source) for source in EXPRESSIONS},
    **{x.__name__: x for x in (names_in_containers, hand_written_step, bprop_and_hooks)},
}

if __name__ == "__main__":
    import mindspore

    lines = []
    for name, program in PROGRAMS.items():
        try:
            lines.append(f"{json.dumps(name)}: {json.dumps(summary(program(mindspore)))}")
        except Exception as error:
            print(name, repr(error)[:300])
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
