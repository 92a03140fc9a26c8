"""Times mindcv's models in real MindSpore, in its own environment.

The arguments are a folder that holds picture.npy, and the models. Each leaves its weights there,
and its logits and seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    import mindcv
    import mindspore as ms

    folder = Path(sys.argv[1])
    picture = ms.Tensor(np.load(folder / "picture.npy"))
    for name in sys.argv[2:]:
        network, times = mindcv.create_model(name).set_train(False), []
        for _ in range(2):  # the first call also sets the kernels up
            start = time.perf_counter()
            logits = network(picture).asnumpy()
            times.append(time.perf_counter() - start)
        ms.save_checkpoint(network, str(folder / f"{name}.ckpt"))
        np.savez(folder / f"{name}.npz", logits=logits, seconds=min(times))
