"""Train LeNet on scikit-learn's digits, as MindSpore's tutorials do. Nothing here names opwire.

    opwire run --mindspore 2 examples/lenet.py [FOLDER]

The checkpoints go in FOLDER, or else in a temporary one.
"""

import sys
from tempfile import TemporaryDirectory
from typing import Any

import mindspore as ms
import numpy as np
from mindspore import nn
from mindspore.dataset import NumpySlicesDataset, transforms, vision
from mindspore.train import CheckpointConfig, LossMonitor, Model, ModelCheckpoint
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

EPOCHS, BATCH = 12, 32


class LeNet5(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 6, 5, pad_mode="valid")
        self.conv2 = nn.Conv2d(6, 16, 5, pad_mode="valid")
        self.fc1 = nn.Dense(16 * 5 * 5, 120)
        self.fc2 = nn.Dense(120, 84)
        self.fc3 = nn.Dense(84, 10)
        self.relu = nn.ReLU()
        self.pool = nn.MaxPool2d(kernel_size=2, stride=2)
        self.flatten = nn.Flatten()

    def construct(self, x: ms.Tensor) -> ms.Tensor:
        x = self.pool(self.relu(self.conv1(x)))
        x = self.pool(self.relu(self.conv2(x)))
        x = self.relu(self.fc1(self.flatten(x)))
        return self.fc3(self.relu(self.fc2(x)))


def batches(images: np.ndarray, labels: np.ndarray, shuffle: bool) -> Any:
    pixels = (images[..., None] * 15).astype(np.uint8)
    data = NumpySlicesDataset((pixels, labels), ["image", "label"], shuffle=shuffle)
    steps = [vision.Resize((32, 32)), vision.Rescale(1 / 80, -1), vision.HWC2CHW()]
    return data.map(steps, "image").map(transforms.TypeCast(ms.int32), "label").batch(BATCH)


def main(folder: str) -> None:
    ms.set_context(mode=ms.GRAPH_MODE)
    ms.set_seed(0)
    digits = load_digits()
    x, test_x, y, test_y = train_test_split(digits.images, digits.target, random_state=0)
    training = batches(x, y, shuffle=True)
    steps = training.get_dataset_size()

    network, loss = LeNet5(), nn.CrossEntropyLoss()
    rates = nn.cosine_decay_lr(0.0, 0.004, EPOCHS * steps, steps, EPOCHS)
    saver = ModelCheckpoint("lenet", folder, CheckpointConfig(steps, keep_checkpoint_max=2))
    model = Model(network, loss, nn.Adam(network.trainable_params(), rates))
    model.train(EPOCHS, training, callbacks=[LossMonitor(steps), saver])

    restored = LeNet5()
    ms.load_param_into_net(restored, ms.load_checkpoint(saver.latest_ckpt_file_name))
    metrics = Model(restored, loss, metrics={"accuracy"}).eval(batches(test_x, test_y, False))
    print(f"accuracy: {metrics['accuracy']:.4f}")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(sys.argv[1] if sys.argv[1:] else temporary)
