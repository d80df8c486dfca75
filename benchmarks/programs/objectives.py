"""Functions to minimise, whose least value is 0. As a program: `objectives.py NAME PARAMETERS_AS_JSON`."""

import json
import math
import sys


def branin(x, y):
    valley = y - 5.1 / (4 * math.pi**2) * x**2 + 5 / math.pi * x - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * math.cos(x) + 10 - 5 / (4 * math.pi)


def bowl(**coordinates):
    return sum((value - 1) ** 2 for value in coordinates.values())


def tuning(rate, layers, optimizer):
    best_exponent, handicap = {"sgd": (-1.5, 0.3), "adam": (-3.5, 0.0), "rmsprop": (-3, 0.6)}[optimizer]
    return (math.log10(rate) - best_exponent) ** 2 + abs(layers - 9) / 5 + handicap


if __name__ == "__main__":
    print(f"loss={globals()[sys.argv[1]](**json.loads(sys.argv[2]))}")
