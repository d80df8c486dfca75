"""Resting a node whose machine keeps failing. What programs do is never counted against it."""

from collections.abc import Sequence

STRIKES = 3
MEMORY_S = 24 * 3600
FIRST_COOL_DOWN_S, LONGEST_COOL_DOWN_S = 60, 6 * 3600


def recent(strikes: Sequence[float], now: float) -> list[float]:
    return [at for at in strikes if now - at < MEMORY_S]


def until(strikes: Sequence[float]) -> float:
    """When a node with these recent machine faults may take ranks again. Each further one doubles the cool-down."""
    if len(strikes) < STRIKES:
        return 0.0
    return max(strikes) + min(LONGEST_COOL_DOWN_S, FIRST_COOL_DOWN_S << min(len(strikes) - STRIKES, 20))
