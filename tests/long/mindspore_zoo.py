"""Ten directories of MindSpore's model zoo each build their network and take training steps.

    opwire run --mindspore 1.8 -m tests.long.mindspore_zoo path/to/models [NAME...]

The checkout is of mindspore-ai/models, unchanged. Each network gets random data, with the loss and
the training wrapper of its directory, in a process of its own. Some import OpenCV and PyYAML.
"""

import importlib
import subprocess
import sys
from pathlib import Path

import mindspore as ms
import numpy as np
from mindspore import nn

rng = np.random.default_rng(0)


def floats(*shape):
    return ms.Tensor(rng.standard_normal(shape, np.float32))


def ints(high, *shape):
    return ms.Tensor(rng.integers(high, size=shape, dtype=np.int32))


def src(module, *arguments):
    """The directories read their settings from the command line as they are imported."""
    sys.argv[1:] = arguments or sys.argv[1:]
    return importlib.import_module(f"src.{module}")


def one_step(network, loss):
    optimizer = nn.Momentum(network.trainable_params(), 0.001, 0.9)
    return nn.TrainOneStepCell(nn.WithLossCell(network, loss), optimizer)


def resnet():
    network = src("resnet", "--config_path", "config/resnet18_cifar10_config.yaml").resnet18(10)
    loss = src("CrossEntropySmooth").CrossEntropySmooth(smooth_factor=0.1, num_classes=10)
    return one_step(network, loss), floats(2, 3, 64, 64), ints(10, 2)


def unet():
    network = src("unet_nested").NestedUNet(1, 2, use_deconv=True, use_bn=True, use_ds=True)
    labels = ms.ops.one_hot(ints(2, 2, 32, 32), 2, ms.Tensor(1.0), ms.Tensor(0.0), 1)
    return (
        one_step(network, src("loss").MultiCrossEntropyWithLogits()),
        floats(2, 1, 32, 32),
        labels,
    )


def ssd():
    config = src("model_utils.config", "--config_path", "config/ssd300_config.yaml").config
    module, boxes = src("ssd"), config.num_ssd_boxes
    network = module.SSDWithLossCell(module.SSD300(module.ssd_mobilenet_v2(), config), config)
    step = module.TrainingWrapper(network, nn.Momentum(network.trainable_params(), 1e-4, 0.9), 1.0)
    return step, floats(2, 3, 300, 300), floats(2, boxes, 4), ints(81, 2, boxes), ints(1, 2, 1) + 99


def cycle_gan():
    args = src("utils.args", "--platform", "CPU", "--ngf", "8", "--ndf", "8").get_args("train")
    module = src("models.cycle_gan")
    generator = module.Generator(module.get_generator(args), module.get_generator(args), True)
    judges = module.get_discriminator(args), module.get_discriminator(args)
    loss = src("models.losses").GeneratorLoss(args, generator, *judges)
    step = module.TrainOneStepG(loss, generator, nn.Adam(generator.trainable_params(), 2e-4))
    return step, floats(1, 3, 64, 64), floats(1, 3, 64, 64)


def crnn():
    config = src("model_utils.config", "--batch_size", "2").config
    network = src("crnn").crnn(config, full_precision=True)
    loss = nn.WithLossCell(network, src("loss").CTCLoss(config.num_step, 5, 2))
    optimizer = nn.SGD(network.trainable_params(), 0.01, 0.9)
    step = src("crnn_for_train").TrainOneStepCellWithGradClip(loss, optimizer)
    return step, floats(2, 3, 32, 100), ints(36, 2, 5)


def bert():
    config = src("bert_model").BertConfig(16, 100, 32, 2, 2, 64)
    module = src("bert_for_pre_training")
    network = module.BertNetworkWithLoss(config, True)
    step = module.BertTrainOneStepCell(network, nn.AdamWeightDecay(network.trainable_params()))
    tokens = ints(100, 2, 16), ints(1, 2, 16) + 1, ints(2, 2, 16), ints(2, 2, 1)
    return step, *tokens, ints(16, 2, 3), ints(100, 2, 3), floats(2, 3).abs()


def lstm():
    network = src("lstm").SentimentNet(50, 16, 16, 2, True, 2, floats(50, 16), 4)
    loss = nn.SoftmaxCrossEntropyWithLogits(sparse=True, reduction="mean")
    return one_step(network, loss), ints(50, 4, 500), ints(2, 4)


def deepfm():
    config = src("model_utils.config", "--batch_size", "8", "--data_vocab_size", "100").config
    step = src("deepfm").ModelBuilder(config, config).get_train_eval_net()[0]
    return step, ints(100, 8, 39), floats(8, 39), ints(2, 8, 1).astype(ms.float32)


def gcn():
    config, labels = (
        src("config").ConfigGCN(),
        np.eye(3, dtype=np.float32)[rng.integers(3, size=20)],
    )
    network = src("gcn").GCN(config, 8, 3)
    step = src("metrics").TrainNetWrapper(network, labels, np.ones(20, np.float32), config)
    return step, floats(20, 20).abs() / 20, floats(20, 8)


def melgan():
    train, model = importlib.import_module("train"), src("model")
    generator, loss = model.Generator(alpha=0.2), src("loss").MelganLoss_G()
    judge = train.BuildDisNetwork(model.MultiDiscriminator(), loss)
    optimizer = nn.Adam(generator.trainable_params(), 1e-4)
    wrapper = src("trainonestep").TrainOneStepCellGEN
    step = wrapper(train.BuildGenNetwork(generator, loss), optimizer, judge, loss)
    return step, floats(1, 1, 8192) / 4, floats(1, 80, 32), ms.Tensor(1.0)


DIRECTORIES = {
    "cv/ResNet": resnet, "cv/Unet": unet, "cv/SSD": ssd, "cv/CycleGAN": cycle_gan, "cv/CRNN": crnn,
    "nlp/Bert": bert, "nlp/LSTM": lstm, "recommend/DeepFM": deepfm, "gnn/GCN": gcn,
    "audio/MELGAN": melgan,
}  # fmt: skip


def train(name):
    sys.path.insert(0, str(Path.cwd()))
    ms.set_seed(0)
    step, *batch = DIRECTORIES[name]()
    step.set_train()
    before = [x.asnumpy() for x in step.trainable_params()]
    results = [step(*batch) for _ in range(2)]
    after = [x.asnumpy() for x in step.trainable_params()]
    changed = sum(not np.array_equal(*pair) for pair in zip(before, after, strict=True))
    assert changed and all(np.isfinite(x).all() for x in after)
    losses = [
        next(
            x.mean().item() for x in (found if isinstance(found, tuple) else [found]) if x.ndim < 2
        )
        for found in results
    ]
    assert np.isfinite(losses).all() and losses[0] != losses[1]
    print(f"{name}: losses {losses}, {changed} of {len(after)} parameters changed")


def main(checkout, *names):
    failed = 0
    for name in names or DIRECTORIES:
        command = [sys.executable, __file__, "--inside", name]
        folder = Path(checkout, "official", name)
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        failed += bool(done.returncode)
        print(f"{name}: {done.stderr[-900:]}" if done.returncode else done.stdout.splitlines()[-1])
    sys.exit(failed)


if __name__ == "__main__":
    arguments, sys.argv[1:] = sys.argv[1:], []
    train(arguments[1]) if arguments[0] == "--inside" else main(*arguments)
