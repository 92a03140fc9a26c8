"""Spreads a batch job over a pool, and survives the loss of a node.

    OPWIRE_URL=http://POOL:8470 python examples/batch.py --workers 4

The weights are published once. Each worker has a context of its own, which the pool places.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np

import opwire
from opwire import nn

MODEL = "examples/batch"
WIDTH, ROWS = 512, 256
ATTEMPTS = 8


def model(x, weights):
    return nn.relu(x @ weights["hidden"]) @ weights["output"]


def make_weights():
    random = np.random.default_rng(0)
    shapes = {"hidden": (WIDTH, WIDTH), "output": (WIDTH, 10)}
    return {key: random.normal(0, WIDTH**-0.5, x).astype(np.float32) for key, x in shapes.items()}


def read_chunk(number):
    return np.random.default_rng(number).standard_normal((ROWS, WIDTH), np.float32)


class Worker:
    def __init__(self):
        self.context, self.weights = opwire.connect(), None

    def score(self, chunk):
        """A lost node takes only the chunk that it was on, which is done again on another."""
        for attempt in range(ATTEMPTS):
            try:
                if self.context.closed:
                    self.context, self.weights = opwire.connect(), None
                self.weights = self.weights or opwire.lookup(MODEL, device=self.context)
                return model(opwire.asarray(chunk, device=self.context), self.weights).numpy()
            except (opwire.ContextLostError, opwire.ServerUnreachableError) as error:
                if attempt == ATTEMPTS - 1:
                    raise
                print(f"moving to another node: {error}", flush=True)
                self.context.close()
                time.sleep(attempt)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=4, help="at least one for each node")
    parser.add_argument("--chunks", type=int, default=200)
    options = parser.parse_args()

    weights = make_weights()
    with opwire.connect():
        opwire.publish(MODEL, weights)

    idle = SimpleQueue()
    for _ in range(options.workers):
        idle.put(Worker())

    def score(number):
        worker = idle.get()
        try:
            return worker.score(read_chunk(number))
        finally:
            idle.put(worker)

    print(f"scoring {options.chunks} chunks on {options.workers} contexts", flush=True)
    with ThreadPoolExecutor(options.workers) as threads:
        scores = np.concatenate(list(threads.map(score, range(options.chunks))))
    print(f"scored {len(scores)} rows; the mean score is {scores.mean(dtype=np.float64):.6f}")


if __name__ == "__main__":
    main()
