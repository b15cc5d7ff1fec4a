"""Decides whether one set-up is faster than another on a noisy machine."""

from collections.abc import Callable

ROUNDS = 3
LEAST_GAIN = 1.03

Rate = Callable[[], float]


def beats(challenger: Rate, holder: Rate) -> bool:
    """Returns whether the challenger's worst rate exceeds the holder's best by 3%.

    They are measured in turn. Of two equal set-ups, one passes three rounds less than once in
    twenty times. A challenger is dropped as soon as it cannot pass.
    """
    best, worst = 0.0, float("inf")
    for _ in range(ROUNDS):
        best, worst = max(best, holder()), min(worst, challenger())
        if worst <= best * LEAST_GAIN:
            return False
    return True
