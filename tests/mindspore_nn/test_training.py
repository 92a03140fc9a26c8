"""What real MindSpore cannot check on a CPU, or gets wrong there; and `Model`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from skimage import metrics

from opwire import mindspore as ms
from opwire.mindspore import Tensor, amp, initializers, nn, ops, release, train


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def batches():
    return ms.dataset.NumpySlicesDataset((normal(12, 2), normal(12, 1)), shuffle=False).batch(4)


def regression(rate=0.1, **options):
    net = nn.Dense(2, 1)
    return net, ms.Model(
        net, nn.MSELoss(), nn.SGD(net.trainable_params(), rate), {"mse"}, **options
    )


def test_lenet_learns_the_digits(server, tmp_path):
    program = Path(__file__).parents[2] / "examples" / "lenet.py"
    command = [sys.executable, "-m", "opwire", "run", "--url", server.url, program, tmp_path]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPWIRE_TOKEN", server.token)
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert float(re.search(r"accuracy: (.*)", output)[1]) >= 0.97
    assert sorted(x.name for x in tmp_path.iterdir()) == ["lenet-11_43.ckpt", "lenet-12_43.ckpt"]


@pytest.mark.parametrize(
    ("init", "expected"),
    [
        ("normal", stats.norm(0, 0.01)),
        ("uniform", stats.uniform(-0.07, 0.14)),
        ("he_normal", stats.norm(0, (2 / 200) ** 0.5)),
        ("XavierUniform", stats.uniform(-0.1, 0.2)),
        (initializers.HeUniform(1, "fan_out"), stats.uniform(-(0.0075**0.5), 2 * 0.0075**0.5)),
        (initializers.TruncatedNormal(0.02), stats.norm(0, 0.02)),
        (initializers.TruncatedNormal(3, 1), stats.truncnorm(-1, 1 / 3, 1, 3)),
    ],
)
def test_initial_distributions(init, expected):
    ms.set_seed(0)
    drawn = initializers.initializer(init, (100, 50, 2, 2)).asnumpy().ravel()
    assert stats.kstest(drawn, expected.cdf).pvalue > 1e-3


def test_a_users_initializer_fills_an_array():
    class Counting(initializers.Initializer):
        def _initialize(self, arr):
            arr.flat = np.arange(arr.size)

    assert nn.Dense(2, 2, Counting()).weight.tolist() == [[0, 1], [2, 3]]


def test_nesterov_momentum_is_pytorchs():
    ours, theirs = ms.Parameter(normal(3)), torch.tensor(normal(3))
    step = nn.Momentum([ours], 0.1, 0.9, use_nesterov=True)
    reference = torch.optim.SGD([theirs], 0.1, 0.9, nesterov=True)
    for gradient in normal(4, 3):
        step((Tensor(gradient),))
        theirs.grad = torch.tensor(gradient)
        reference.step()
    np.testing.assert_allclose(ours.asnumpy(), theirs, rtol=1e-5)


def test_layerwise_optimisers_move_by_a_share_of_the_norm():
    makers = lambda x: nn.Lamb(x, 0.1), lambda x: nn.LARS(nn.SGD(x, 1.0), coefficient=0.1)
    for make in makers:
        weight = ms.Parameter([3.0, 4.0], "weight")
        make([weight])((Tensor([7.0, -7.0]),))
        np.testing.assert_allclose(weight.asnumpy(), [3 - 0.125**0.5, 4 + 0.125**0.5], rtol=1e-4)


def test_layers_that_mindspore_lacks_on_a_cpu():
    x, y = abs(normal(2, 1, 3, 12, 12)) / 4
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    similarity = metrics.structural_similarity(x[0], y[0], data_range=1, **options)
    assert float(nn.SSIM()(Tensor(x), Tensor(y))) == pytest.approx(similarity, abs=1e-5)
    ratio = metrics.peak_signal_noise_ratio(x, y, data_range=1)
    assert float(nn.PSNR()(Tensor(x), Tensor(y))) == pytest.approx(ratio)
    patches = nn.Unfold([1, 2, 2, 1], [1, 3, 3, 1], [1, 1, 1, 1])(Tensor(x)).asnumpy()
    np.testing.assert_array_equal(patches[0, :, 1, 2], x[0, :, 3:5, 6:8].transpose(1, 2, 0).ravel())


@pytest.mark.parametrize("mode", [ms.PYNATIVE_MODE, ms.GRAPH_MODE])
def test_an_overflow_skips_the_step_and_lowers_the_scale(mode):
    ms.set_context(mode=mode)
    net = nn.Dense(1, 1, "ones", has_bias=False)
    optimizer = nn.Momentum(net.trainable_params(), 0.25, 0.0)
    step = nn.TrainOneStepWithLossScaleCell(net, optimizer, nn.DynamicLossScaleUpdateCell(8, 2, 2))
    seen = []
    for value in (1.0, 1e38, 1.0, 1.0, 1.0):
        _, overflow, scale = step(Tensor([[value]]))
        seen.append((bool(overflow), float(scale), float(net.weight)))
    assert seen == [(0, 8, 0.75), (1, 8, 0.75), (0, 4, 0.5), (0, 4, 0.25), (0, 8, 0)]
    assert int(optimizer.global_step) == 4


def test_a_loss_scaler_grows_and_shrinks():
    scaler, scales = amp.DynamicLossScaler(8, 2, 2), []
    for value in (1.0, 1.0, np.inf, 1.0):
        scaler.adjust(amp.all_finite(scaler.unscale(scaler.scale((Tensor([value]),)))))
        scales.append(float(scaler.scale_value))
    assert scales == [8, 16, 8, 8]


@pytest.mark.parametrize(("level", "bits"), [("O1", "fff"), ("O2", "ffh"), ("O3", "fhh")])
def test_mixed_precision_levels(level, bits):
    net, seen = nn.SequentialCell(nn.Dense(2, 2), nn.LayerNorm((2,)), nn.Tanh()), []
    for cell in net:
        cell.register_forward_hook(lambda cell, inputs, output: seen.append(output.dtype))
    amp.auto_mixed_precision(net, level)
    value, gradients = ms.value_and_grad(net, None, net.trainable_params())(Tensor(normal(3, 2)))
    assert seen == [ms.float16, *(ms.float16 if x == "h" else ms.float32 for x in bits[1:])]
    assert {x.dtype for x in (value, *gradients)} == {ms.float32}


def test_fit_evaluates_calls_back_and_stops_early(tmp_path):
    (earlier := tmp_path / "run-1_3.ckpt").write_text("of an earlier run")
    events, (_, model) = [], regression(0.0)
    hear = train.LambdaCallback(
        on_train_epoch_end=lambda run: events.append(run.original_args().cur_step_num),
        on_eval_end=lambda run: events.append(list(run.original_args().metrics)),
    )
    config = ms.CheckpointConfig(2, keep_checkpoint_max=1, append_info=["epoch_num"])
    callbacks = [hear, ms.EarlyStopping(patience=2), ms.ModelCheckpoint("run", tmp_path, config)]
    model.fit(9, batches(), batches(), callbacks=callbacks)
    assert events == [["mse"], 3, ["mse"], 6, ["mse"], 9]
    assert sorted(tmp_path.iterdir()) == [earlier, last := tmp_path / "run_1-3_3.ckpt"]
    assert int(ms.load_checkpoint(last)["epoch_num"]) == 3


def test_a_sink_size_sets_the_length_of_an_epoch():
    (_, model), history = regression(0.0), ms.History()
    model.train(4, batches(), history, dataset_sink_mode=True, sink_size=2)
    first, *_, last = losses = history.history["net_output"]
    assert first == last
    assert len(set(losses)) == 3


def test_the_learning_rate_callbacks():
    _, model = regression(1e-9)
    plateau = ms.ReduceLROnPlateau("loss", factor=0.5, patience=2)
    model.train(3, batches(), [plateau, ms.LearningRateScheduler(lambda rate, step: rate * 2)])
    assert float(model.train_network.optimizer.learning_rate) == pytest.approx(2**8 * 1e-9)


def test_a_scaled_loss_trains_as_a_plain_one():
    found = []
    for options in ({}, {"loss_scale_manager": ms.FixedLossScaleManager(1024)}):
        ms.set_seed(0)
        _, model = regression(**options)
        model.train(2, batches())
        found.append(model.predict(ops.ones((1, 2))).item())
    assert found[0] == pytest.approx(found[1])


def test_the_releases_differ_and_an_unstated_one_refuses(monkeypatch):
    def probe():
        net = nn.LayerNorm((1,))
        nn.SGD(net.trainable_params(), 1.0, weight_decay=0.5)((Tensor([0.0]),) * 2)
        return float(net.gamma)

    assert probe() == 1
    monkeypatch.setattr(release._Following, "stated", False)
    with pytest.raises(RuntimeError, match="--mindspore"):
        probe()
    monkeypatch.setattr(release._Following, "version", release.VERSIONS["1.8"])
    assert probe() == 0.5
    assert nn.Dense(1, 1).bias.tolist() == [0]
