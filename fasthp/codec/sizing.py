"""Finding the step at which a field takes the bytes that it is allowed."""

import math

_MOST_TRIES = 14


class StepSearch:
    """Size falls as the step grows, nearly as a power of it but not smoothly. `step` is the next one to try."""

    def __init__(self, step: float, finest: float, coarsest: float, slack: float) -> None:
        self._finest, self._coarsest, self._slack = finest, coarsest, slack
        self._tried: list[tuple[float, int]] = []
        self.step, self.done = min(max(step, finest), coarsest), False

    def forget(self) -> None:
        """Drop the sizes so far, which other settings gave."""
        self._tried.clear()

    def record(self, size: int, allowed: float) -> None:
        """Take the size that `step` gave."""
        self._tried.append((self.step, size))
        at_limit = self.step <= self._finest if size <= allowed else self.step >= self._coarsest
        late = len(self._tried) >= _MOST_TRIES
        fitted = any(size <= allowed for _, size in self._tried)
        self.done = allowed * (1 - self._slack) <= size <= allowed or at_limit or (late and fitted)
        wanted = self.step * 4 if late else self._aim(max(allowed, 1) * (1 - self._slack / 2))
        self.step = min(max(wanted, self._finest), self._coarsest)

    def _aim(self, wanted: float) -> float:
        """In logarithms, go between the latest tries on each side of `wanted`, or else on from the last two."""
        *earlier, (step, excess) = ((math.log(step), math.log(size / wanted)) for step, size in self._tried)
        across = [(at, other) for at, other in earlier if other * excess < 0]
        if across:
            at, other = across[-1]
            move = (at - step) * min(max(excess / (excess - other), 0.03), 0.97)
        else:
            slopes = ((other - excess) / (at - step) for at, other in reversed(earlier) if abs(at - step) > 0.05)
            move = min(max(-excess / min(next(slopes, -1), -0.02), -4), 4)
        return math.exp(min(step + move, 709))
