"""Train the example model, and write it with an image that it never saw.

Usage: python examples/digits/make.py (needs tensorflow and scikit-learn)

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine
Learning Repository, CC BY 4.0), as scikit-learn ships it.
"""

import shutil
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

FOLDER = Path(__file__).parent
TRAINING_IMAGES = 1500
STEPS = 2000
BATCH = 64


class Digits(tf.Module):  # type: ignore[misc]
    """A small convolutional network for one dark digit that fills a light image of any size."""

    def __init__(self) -> None:
        super().__init__()
        shapes = [(3, 3, 1, 16), (3, 3, 16, 24), (2 * 2 * 24, 10)]
        scaled = [tf.random.normal(shape) * (2 / np.prod(shape[:-1])) ** 0.5 for shape in shapes]
        self.kernels = [tf.Variable(value, name=f"kernel{i}") for i, value in enumerate(scaled)]
        self.biases = [tf.Variable(tf.zeros(s[-1]), name=f"bias{i}") for i, s in enumerate(shapes)]

    def logits(self, image: tf.Tensor) -> tf.Tensor:
        x = 1 - tf.image.resize(image, [8, 8], method="area") / 255
        for layer in range(2):
            with tf.name_scope(f"conv{layer}"):
                x = tf.nn.conv2d(x, self.kernels[layer], 1, "SAME")
                x = tf.nn.relu(tf.nn.bias_add(x, self.biases[layer]))
                x = tf.nn.max_pool2d(x, 2, 2, "VALID")
        with tf.name_scope("dense"):
            return tf.nn.bias_add(tf.reshape(x, [-1, 96]) @ self.kernels[2], self.biases[2])

    def serve(self, image: tf.Tensor) -> dict[str, tf.Tensor]:
        logits = self.logits(image)
        return {"digit": tf.argmax(logits, axis=1), "probabilities": tf.nn.softmax(logits)}


def train(model: Digits, images: tf.Tensor, labels: tf.Tensor) -> None:
    def step() -> None:
        batch = tf.random.uniform([BATCH], maxval=TRAINING_IMAGES, dtype=tf.int32)
        noisy = tf.cast(tf.gather(images, batch), tf.float32) + tf.random.normal(
            [BATCH, 8, 8, 1], 0, 40
        )
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(
                tf.gather(labels, batch), model.logits(noisy)
            )
            loss = tf.reduce_mean(losses)
        for variable, gradient in zip(
            model.variables, tape.gradient(loss, model.variables), strict=True
        ):
            variable.assign_sub(0.1 * gradient)

    compiled = tf.function(step)
    for _ in range(STEPS):
        compiled()


def main() -> None:
    tf.random.set_seed(0)
    data = load_digits()
    images = np.round(255 - data.images[..., None] * 255 / 16).astype(np.uint8)
    model = Digits()
    train(model, tf.constant(images), tf.constant(data.target))

    held_out, labels = images[TRAINING_IMAGES:], data.target[TRAINING_IMAGES:]
    right = int(np.sum(model.serve(held_out)["digit"].numpy() == labels))
    print(f"{right} of {len(labels)} held-out digits are right")

    spec = tf.TensorSpec([None, None, None, 1], tf.uint8, name="image")
    shutil.rmtree(FOLDER / "model", ignore_errors=True)
    tf.saved_model.save(
        model, str(FOLDER / "model"), tf.function(model.serve).get_concrete_function(spec)
    )
    (FOLDER / "model/fingerprint.pb").unlink()
    (FOLDER / "model/assets").rmdir()
    seven = held_out[labels == 7][0].repeat(8, axis=0).repeat(8, axis=1)
    tf.io.write_file(str(FOLDER / "seven.png"), tf.io.encode_png(seven))
    print("seven.png:", model.serve(seven[None])["probabilities"].numpy())


if __name__ == "__main__":
    main()
