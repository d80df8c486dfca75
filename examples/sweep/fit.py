"""Fits a line by stochastic gradient descent. An ordinary script: it takes options, and prints `loss=...`."""

import argparse
import random

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float, default=0.01)
parser.add_argument("--momentum", type=float, default=0.0)
parser.add_argument("--noise", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()

source = random.Random(options.seed)
slope = speed = 0.0
for _epoch in range(10):
    for _ in range(200):
        x = source.gauss(0, 1)
        error = slope * x - (3 * x + source.gauss(0, options.noise))
        speed = options.momentum * speed - options.rate * error * x
        slope += speed
    print(f"loss={(slope - 3) * (slope - 3)}")
