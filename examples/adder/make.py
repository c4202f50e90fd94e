"""Write an untrained recurrent network that learns binary addition, and sums for it to learn from.

Usage: python examples/adder/make.py (needs tensorflow)

The graph is in TensorFlow 1's style: one queue holds the file's name, a second one shuffles its
lines into batches, and the loop's gradient keeps each bit's state on stacks.
"""

import random
from pathlib import Path

import tensorflow.compat.v1 as tf

FOLDER = Path(__file__).parent
DATA = "examples/adder/sums.csv"
BITS = 16
HIDDEN = 16
LINES = 500


def batches() -> list[tf.Tensor]:
    _, line = tf.TextLineReader().read(
        tf.train.string_input_producer(tf.constant([DATA], name="data"), name="files")
    )
    columns: list[tf.Tensor] = tf.train.shuffle_batch(
        tf.decode_csv(line, [[0]] * 3), 32, capacity=256, min_after_dequeue=64, name="examples"
    )
    return columns


def bits(numbers: tf.Tensor) -> tf.Tensor:
    """One row for each bit, the lowest first."""
    return tf.cast(tf.bitwise.right_shift(numbers, tf.range(BITS)[:, None]) % 2, tf.float32)


def logits(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    kernel = tf.get_variable("kernel", [2 + HIDDEN, HIDDEN])
    bias = tf.get_variable("bias", [HIDDEN])
    readout = tf.get_variable("readout", [HIDDEN])
    states = tf.scan(
        lambda state, pair: tf.tanh(tf.concat([pair, state], 1) @ kernel + bias),
        tf.stack([bits(a), bits(b)], 2) * 2 - 1,
        tf.zeros([tf.size(a), HIDDEN]),
    )
    return tf.reduce_sum(states * readout, 2, name="logits")


def main() -> None:
    random.seed(0)
    pairs = [[random.getrandbits(BITS - 1) for _ in "ab"] for _ in range(LINES)]
    (FOLDER / "sums.csv").write_text("".join(f"{a},{b},{a + b}\n" for a, b in pairs))

    tf.disable_v2_behavior()
    tf.set_random_seed(0)
    a, b, total = batches()
    guess = logits(
        *(tf.placeholder_with_default(x, [None], name) for x, name in ((a, "a"), (b, "b")))
    )
    digits = tf.bitwise.left_shift(tf.cast(guess > 0, tf.int32), tf.range(BITS)[:, None])
    right = tf.equal(tf.reduce_sum(digits, 0, name="sum"), total)
    tf.summary.scalar("accuracy", tf.reduce_mean(tf.cast(right, tf.float32)))
    loss = tf.nn.sigmoid_cross_entropy_with_logits(labels=bits(total), logits=guess)
    step = tf.train.create_global_step()
    tf.train.AdamOptimizer(0.01).minimize(tf.reduce_mean(loss, name="loss"), step, name="train")
    tf.train.Saver().export_meta_graph(str(FOLDER / "adder.meta"), strip_default_attrs=True)


if __name__ == "__main__":
    main()
