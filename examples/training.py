"""Trains a small swiglu head with CTC loss. The weights are uploaded once, and never come back.

The features are a speech model's scores from speech.npz, with the classes shuffled, so the head
has to learn to put them back. Each step is one round trip, which brings back only the loss.

    python examples/training.py [HOST:PORT]
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import opwire as ow

STEPS, HIDDEN, RATE = 60, 48, 0.02
Weights = dict[str, ow.Array]


def load_batch() -> dict[str, ow.Array]:
    data = np.load(Path(__file__).with_name("speech.npz"))
    shuffled = data["logits"][..., np.random.default_rng(0).permutation(len(data["vocab"]))]
    names = ("label", "logits_length", "labels_length")
    return {"features": ow.asarray(shuffled), **{name: ow.asarray(data[name]) for name in names}}


def initial_weights(classes: int) -> Weights:
    rng = np.random.default_rng(1)
    shapes = {"gate": (classes, 2 * HIDDEN), "out": (HIDDEN, classes)}
    weights = {name: rng.normal(0, shape[0] ** -0.5, shape) for name, shape in shapes.items()}
    return {name: ow.asarray(array, "float32") for name, array in weights.items()}


def loss_of(weights: Weights, batch: dict[str, ow.Array]) -> ow.Array:
    features = ow.layer_norm(batch["features"], begin_norm_axis=-1)
    logits = ow.swiglu(features @ weights["gate"]) @ weights["out"]
    loss, _ = ow.warpctc(logits, batch["label"], batch["logits_length"], batch["labels_length"])
    return loss.sum() / batch["labels_length"].sum().astype("float32")


@ow.jit
def adam_step(
    weights: Weights, means: Weights, squares: Weights, batch: dict[str, ow.Array], step: int
) -> ow.Array:
    loss, gradients = ow.value_and_grad(loss_of)(weights, batch)
    for name, gradient in gradients.items():
        means[name] += 0.1 * (gradient - means[name])
        squares[name] += 0.001 * (gradient**2 - squares[name])
        spread = ow.sqrt(squares[name] / (1 - 0.999**step)) + 1e-8
        weights[name] -= RATE * means[name] / (1 - 0.9**step) / spread
    return loss


def train(steps: int = STEPS) -> Iterator[float]:
    """The loss for each label, before each step, on the current client."""
    batch = load_batch()
    weights = initial_weights(batch["features"].shape[-1])
    means, squares = ({name: ow.zeros_like(w) for name, w in weights.items()} for _ in range(2))
    for step in range(1, steps + 1):
        yield float(adam_step(weights, means, squares, batch, step))


if __name__ == "__main__":
    with ow.connect(*sys.argv[1:2]):
        for step, loss in enumerate(train()):
            if step % 10 == 0 or step == STEPS - 1:
                print(f"step {step:2}: CTC loss for each label {loss:.4f}")
