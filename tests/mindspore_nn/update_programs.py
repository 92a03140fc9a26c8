"""Programs whose results real MindSpore 2.10 gave. Run this file with it to record them again."""

import json
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_suffix(".json")
START, GRADIENT = np.float32([1, -2, 3]), np.float32([0.5, 1e-7, -2])

OPTIMIZERS = {
    "SGD": {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1},
    "Adam": {"lr": 0.1, "maximize": True},
    "AdamW": {"lr": 0.1, "amsgrad": True},
}
SCHEDULERS = {
    "StepLR": (2, 0.5),
    "MultiStepLR": ([1, 4, 4], 0.5),
    "ExponentialLR": (0.5,),
    "LinearLR": (0.25, 0.0, 3),
    "CosineAnnealingLR": (3, 0.01),
    "LambdaLR": (lambda epoch: 1 / (epoch + 1),),
}


def results(ms, optim, compiled=lambda function: function):
    ops, gradient, found = ms.ops, ms.Tensor(GRADIENT), {}

    def parameters(count):
        return [
            ms.Parameter(ms.Tensor(np.abs(START) if n else START), f"p{n}") for n in range(count)
        ]

    for name, settings in OPTIMIZERS.items():
        x, y = parameters(2)
        groups = [{"params": [x]}, {"params": [y], "lr": 0.3}]
        optimizer = getattr(optim, name)(groups, **settings)
        step = compiled(optimizer)
        for n in range(4):
            step((gradient / (n + 1), gradient))
            if n == 1:
                optimizer.param_groups[1]["lr"] = 0.05
        found[name] = [x, y]
    for name, settings in SCHEDULERS.items():
        scheduler = getattr(optim.lr_scheduler, name)(optim.SGD(parameters(1), 0.1), *settings)
        step, found[name] = compiled(scheduler.step), []
        for _ in range(7):
            found[name] += scheduler.get_last_lr()
            step()
    ops.Adam()(*(state := parameters(3)), 0.81, 0.98, 0.1, 0.9, 0.99, 1e-8, gradient)
    found["ops.Adam"] = state
    ops.AdamWeightDecay()(*(state := parameters(3)), 0.1, 0.9, 0.99, 1e-8, 0.5, gradient)
    found["ops.AdamWeightDecay"] = state
    ops.ApplyMomentum()(*(state := parameters(2)), ms.Tensor(0.1), gradient, ms.Tensor(0.9))
    found["ops.ApplyMomentum"] = state
    ops.ApplyGradientDescent()(*(state := parameters(1)), ms.Tensor(0.1), gradient)
    found["ops.ApplyGradientDescent"] = state
    x, (weight,) = ms.Tensor(START), parameters(1)
    found["clip_by_norm"] = [*ops.clip_by_norm([x, gradient], 1.0), ops.clip_by_norm(x, 9.0, 1.0)]
    value, pull, aux = ms.vjp(
        lambda a, b: (a * b * weight, a), x, gradient, weights=[weight], has_aux=True
    )
    of_inputs, of_weights = pull(x)
    found["vjp"] = [value, aux, *of_inputs, *of_weights]

    def partly_constant(a):
        with ms._no_grad():
            square = a * a
        return square * a

    found["no_grad"] = [ms.grad(partly_constant)(x)]
    return {name: [x.asnumpy().tolist() for x in values] for name, values in found.items()}


if __name__ == "__main__":
    import mindspore
    from mindspore.experimental import optim

    RECORDING.write_text(json.dumps(results(mindspore, optim)) + "\n")
