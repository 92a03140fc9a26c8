import numpy as np
import torch
import torch.nn.functional as F

from opwire import float32, int32, nn
from tests.operators.table import OpCase, Raises, Sample, normal, through_torch, uniform, values


def case(name, *samples, torch_form=None, **more):
    reference = through_torch(torch_form or getattr(F, name))
    return OpCase(getattr(nn, name), reference, list(samples), **more)


def activation(name, *more, **options):
    tails = Sample(values([-200, -20, -6, -1e-3, 0, 1e-3, 6, 20, 200, np.nan]))
    return case(name, Sample(normal(3, 37)), *more, edges=[tails], **options)


def softmax(name):
    return case(
        name,
        Sample(normal(3, 37)),
        Sample(normal(2, 3, 21), axis=1),
        edges=[
            Sample(values([1e4, 0, -1e4])),
            Sample(values([[0, -np.inf], [-np.inf, -np.inf], [np.nan, 0], [np.inf, 0]])),
            Sample(values([[0, -np.inf, np.nan], [-np.inf, -np.inf, 0]]), axis=0),
            Sample(normal(2, 0)),
        ],
        errors=[Raises(ValueError, "axis 2 is out of range", Sample(normal(3, 5), axis=2))],
        torch_form=lambda x, axis=-1: getattr(torch, name)(x, axis),
    )


def padded_conv2d(x, weight, padding):
    return F.conv2d(F.pad(x, [amount for pair in padding[::-1] for amount in pair]), weight)


IMAGES = normal(2, 4, 7, 6)
VOLUME = normal(1, 2, 4, 5, 6)
CHANNEL = normal(4)

CASES = [
    *map(activation, ("relu", "sigmoid", "silu", "mish")),
    activation("softplus", Sample(normal(37), 2.5, 3)),
    activation("gelu", Sample(normal(37), approximate="tanh")),
    softmax("softmax"),
    softmax("log_softmax"),
    case(
        "linear",
        Sample(normal(2, 3, 5), normal(4, 5), CHANNEL),
        Sample(normal(5), normal(4, 5)),
        errors=[Raises(ValueError, "last axis of x to have 5", Sample(normal(3), normal(4, 5)))],
    ),
    case("conv1d", Sample(normal(2, 4, 19), normal(6, 2, 3), normal(6), 2, 2, 2, 2)),
    case(
        "conv2d",
        Sample(IMAGES, normal(7, 4, 3, 3), normal(7), padding=1),
        Sample(IMAGES, normal(2, 4, 3, 2), stride=(2, 3), padding=(2, 0), dilation=(2, 1)),
        Sample(IMAGES, normal(4, 1, 3, 3), padding="same", groups=4),
        Sample(normal(4, 5, 5), normal(3, 4, 1, 1)),
        edges=[Sample(normal(0, 4, 5, 5), normal(3, 4, 3, 3))],
        errors=[
            Raises(
                ValueError,
                r"expected weight.shape\[1\] to be 4",
                Sample(IMAGES, normal(2, 3, 3, 3)),
            ),
            Raises(ValueError, "the kernel spans", Sample(IMAGES, normal(2, 4, 9, 9))),
            Raises(ValueError, "stride is", Sample(IMAGES, normal(2, 4, 3, 3), stride=0)),
            Raises(ValueError, "groups is 3", Sample(IMAGES, normal(3, 1, 3, 3), groups=3)),
            Raises(ValueError, "bias has shape", Sample(IMAGES, normal(2, 4, 3, 3), normal(3))),
        ],
    ),
    case(
        "conv2d",
        Sample(IMAGES, normal(2, 4, 2, 3), padding=((0, 3), (1, 0))),
        torch_form=padded_conv2d,
        label="uneven-padding",
    ),
    case("conv3d", Sample(VOLUME, normal(3, 2, 2, 3, 3), normal(3), (1, 2, 1), 1)),
    case("max_pool1d", Sample(normal(2, 3, 41), 3, 2, 1, 2)),
    case(
        "max_pool2d",
        Sample(IMAGES, 3, 2, 1),
        Sample(IMAGES, (2, 3), (3, 2), ceil_mode=True),
        Sample(IMAGES, (7, 6)),
        edges=[Sample(values([[[1, np.nan, -np.inf, -np.inf]] * 2]), 2)],
        errors=[Raises(ValueError, "padding is 2", Sample(IMAGES, 2, padding=2))],
    ),
    case("max_pool2d", Sample(IMAGES, 3, 2, 1), dtypes=(int32,), label="integers"),
    case("max_pool3d", Sample(VOLUME, 2, 1, 1)),
    case("avg_pool1d", Sample(normal(2, 3, 41), 4, 3, 1)),
    case(
        "avg_pool2d",
        Sample(IMAGES, 2),
        Sample(IMAGES, 3, 2, 1, count_include_pad=False),
        Sample(IMAGES, 3, 2, 1, ceil_mode=True),
        Sample(IMAGES, (7, 6)),
    ),
    case("avg_pool3d", Sample(VOLUME, 3, 2, 1, True, False)),
    case(
        "layer_norm",
        Sample(normal(3, 37), (37,), normal(37), normal(37)),
        Sample(IMAGES, (7, 6)),
        errors=[Raises(ValueError, "expected the last extents", Sample(IMAGES, (7,)))],
    ),
    case(
        "layer_norm",
        edges=[Sample(uniform(1000, 1001, 2, 3000), (3000,))],
        torch_form=F.layer_norm,
        dtypes=(float32,),
        looser=(20, "a float32 mean near 1000 is only good to 3e-5, a 1e-4 part of the spread"),
        label="large-mean",
    ),
    case("rms_norm", Sample(normal(3, 37), (37,), normal(37), 1e-6)),
    case(
        "group_norm",
        Sample(IMAGES, 2, CHANNEL, CHANNEL),
        Sample(normal(3, 8), 2),
        errors=[Raises(ValueError, "num_groups is 3", Sample(IMAGES, 3))],
    ),
    case(
        "batch_norm",
        Sample(IMAGES, CHANNEL, uniform(0.5, 2, 4), CHANNEL, CHANNEL),
        Sample(normal(5, 4), CHANNEL, uniform(0.5, 2, 4)),
        Sample(IMAGES, None, None, CHANNEL, CHANNEL, training=True),
        errors=[Raises(ValueError, "running_mean or running_var", Sample(IMAGES, None, None))],
    ),
]
