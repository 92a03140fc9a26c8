"""ResNet-18 for inference, over weights named as timm and torchvision name them."""

from opwire import Tensor, nn

Weights = dict[str, Tensor]


def conv_norm(x: Tensor, weights: Weights, conv: str, norm: str, stride: int = 1) -> Tensor:
    kernel = weights[f"{conv}.weight"]
    x = nn.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
    names = ("running_mean", "running_var", "weight", "bias")
    return nn.batch_norm(x, *(weights[f"{norm}.{name}"] for name in names))


def block(x: Tensor, weights: Weights, name: str, stride: int) -> Tensor:
    y = nn.relu(conv_norm(x, weights, f"{name}.conv1", f"{name}.bn1", stride))
    y = conv_norm(y, weights, f"{name}.conv2", f"{name}.bn2")
    if stride > 1:
        x = conv_norm(x, weights, f"{name}.downsample.0", f"{name}.downsample.1", stride)
    return nn.relu(x + y)


def resnet18(images: Tensor, weights: Weights) -> Tensor:
    """The logits of normalised (N, 3, H, W) images."""
    x = nn.relu(conv_norm(images, weights, "conv1", "bn1", stride=2))
    x = nn.max_pool2d(x, 3, stride=2, padding=1)
    for stage in (1, 2, 3, 4):
        x = block(x, weights, f"layer{stage}.0", stride=1 if stage == 1 else 2)
        x = block(x, weights, f"layer{stage}.1", stride=1)
    return nn.linear(x.mean(axis=(2, 3)), weights["fc.weight"], weights["fc.bias"])
