"""Random ops, against Threefry-2x32 on Python integers."""

import math

import torch

from table.harness import Table, ints, normal, op

case = Table()
KEY, WORD = ints(0, 2**63), 2**32


def threefry(key, counter):
    keys, (a, b) = divmod(key, WORD), divmod(counter, WORD)
    keys = [*keys, keys[0] ^ keys[1] ^ 0x1BD11BDA]
    for turn in range(20):
        if turn % 4 == 0:
            a, b = a + keys[turn // 4 % 3], (b + keys[(turn // 4 + 1) % 3] + turn // 4) % WORD
        a = (a + b) % WORD
        b = sum(divmod(b << (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8], WORD)) ^ a
    return (a + keys[2]) % WORD, (b + keys[0] + 5) % WORD


assert threefry(0, 0) == (0x6B200159, 0x99BA4EFE)  # A known answer of Random123.


def fractions(key, shape):
    words = (threefry(key.item(), position) for position in range(math.prod(shape)))
    return torch.tensor([(a ^ b) / WORD for a, b in words], dtype=torch.float64).reshape(shape)


case(
    "random_uniform.f32",
    [KEY],
    op("random_uniform", [3, 19]),
    lambda key: fractions(key, [3, 19]).float(),
)
case(
    "dropout.symbolic",
    [normal("n", 7), KEY],
    op("dropout", 0.25),
    lambda x, key: x * (fractions(key, x.shape) >= 0.25) / 0.75,
    grad=False,
)
