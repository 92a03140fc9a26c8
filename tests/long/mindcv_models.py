"""mindcv's smallest model of each family, and its training losses, against real MindSpore's.

Put a checkout of mindcv on PYTHONPATH. The first command needs an environment with MindSpore.

    python tests/long/mindcv_models.py record FOLDER
    opwire run --mindspore 2 python tests/long/mindcv_models.py check FOLDER [--jit] [MODEL...]
"""

import argparse
import math
import sys
from pathlib import Path

import mindcv
import mindspore as ms
import numpy as np
from mindspore import nn

# Each model, under a picture size that it takes. Those of 224 and more take no smaller one.
MODELS = {
    name: size
    for size, names in {
        64: """BiT_resnet50 convnextv2_atto densenet121 dpn92 edgenext_xx_small efficientnet_b0
            ghostnet_050 googlenet hrnet_w32 mixnet_s mnasnet_050 mobilenet_v1_025
            mobilenet_v2_035_96 mobilenet_v3_small_075 mobilevit_xx_small nasnet_a_4x1056
            pnasnet poolformer_s12 pvt_v2_b0 regnet_x_200mf repvgg_a0 res2net50 resnest14
            resnet18 resnetv2_50 rexnet_09 seresnet18 shufflenet_v1_g3_05 shufflenet_v2_x0_5
            skresnet18 squeezenet1_1 xception""",
        96: "inception_v3 inception_v4",
        160: "cmt_tiny",
        224: """cait_xxs24_224 coat_lite_tiny convit_tiny crossvit_9 mae_b_16_224_finetune
            mlp_mixer_s_p32 pit_ti pvt_tiny repmlp_t224 swin_tiny vgg11 visformer_tiny vit_b_32_224
            volo_d1 xcit_tiny_12_p16_224""",
        256: "halonet_50t swinv2_tiny_window8",
    }.items()
    for name in names.split()
}
# Models without dropout, and their optimisers. A deep one with batch normalisation would not do:
# on so small a batch, its own losses drift apart when only the rounding changes.
TRAINED = {"resnet18": "momentum", "convnextv2_atto": "sgd", "pvt_v2_b0": "adamw"}


def pictures(count, size):
    return ms.Tensor(np.random.default_rng(0).standard_normal((count, 3, size, size), np.float32))


def scramble(network):
    """Many parameters start at 0 or 1, which would hide the layers around them."""
    draw = np.random.default_rng(1)
    for name, weight in network.parameters_and_names():
        if weight.dtype == ms.float32 and (weight.requires_grad or "moving_" in name):
            noise = draw.standard_normal(weight.shape, np.float32)
            if weight.ndim > 1:
                noise /= math.sqrt(weight.size / weight.shape[0])
            else:
                noise = 0.1 * noise + ("gamma" in name or "variance" in name)
            weight.set_data(ms.Tensor(noise.astype(np.float32)))


def logits(network, name, compiled):
    network.set_train(False)
    return (ms.jit(network) if compiled else network)(pictures(1, MODELS[name])).asnumpy()


def losses(network, name, compiled):
    optimizer = mindcv.create_optimizer(
        network.trainable_params(), opt=TRAINED[name], lr=1e-4, weight_decay=1e-4
    )
    loss = mindcv.create_loss("CE", label_smoothing=0.1)
    step = nn.TrainOneStepCell(nn.WithLossCell(network, loss), optimizer).set_train()
    step = ms.jit(step) if compiled else step
    batch = pictures(4, 64), ms.Tensor(np.arange(4, dtype=np.int32))
    return np.array([step(*batch).asnumpy() for _ in range(5)])


def record(folder, name, measure, _):
    network = mindcv.create_model(name)
    # Scrambled, XCiT's twelve blocks magnify a change in the input's last bit to 2%.
    if not name.startswith("xcit"):
        scramble(network)
    ms.save_checkpoint(network, str(folder / f"{name}.ckpt"))
    np.save(folder / f"{name}.{measure.__name__}.npy", measure(network, name, False))
    return "recorded"


def check(folder, name, measure, compiled):
    if not (path := folder / f"{name}.{measure.__name__}.npy").exists():
        return "not recorded"
    network = mindcv.create_model(name)
    weights = ms.load_checkpoint(str(folder / f"{name}.ckpt"))
    assert list(weights) == list(network.parameters_dict()), "the parameters' names differ"
    ms.load_param_into_net(network, weights)
    expected = np.load(path)
    error = np.abs(measure(network, name, compiled) - expected).max() / np.abs(expected).max()
    assert error < 1e-3, f"differs by {error:.1e} of the largest value"
    return f"agrees to {error:.1e}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--jit", action="store_true")
    options = parser.parse_intermixed_args()
    action, failures = {"record": record, "check": check}[options.action], 0
    for name in options.models:
        for measure in (logits, losses) if name in TRAINED else (logits,):
            try:
                outcome = action(options.folder, name, measure, options.jit)
            except Exception as error:
                outcome, failures = f"FAILED {error!r}"[:300], failures + 1
            print(name, measure.__name__, outcome, flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
