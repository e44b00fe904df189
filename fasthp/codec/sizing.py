"""Finding the step at which a field takes the bytes that it is allowed."""

import math

_MOST_TRIES = 14


class StepSearch:
    """Size falls as the step grows, nearly as a power of it but not smoothly. `step` is the next one to try."""

    def __init__(self, step: float, finest: float, coarsest: float, slack: float) -> None:
        self._finest, self._coarsest, self._slack = finest, coarsest, slack
        self._tried: list[tuple[float, int]] = []
        self.step, self.done = min(max(step, finest), coarsest), False

    def record(self, size: int, allowed: float) -> None:
        """Take the size that `step` gave."""
        self._tried.append((self.step, size))
        at_limit = self.step <= self._finest if size <= allowed else self.step >= self._coarsest
        late = len(self._tried) >= _MOST_TRIES
        fitted = any(size <= allowed for _, size in self._tried)
        self.done = allowed * (1 - self._slack) <= size <= allowed or at_limit or (late and fitted)
        wanted = self.step * 2 if late else self._aim(max(allowed, 1) * (1 - self._slack / 2))
        self.step = min(max(wanted, self._finest), self._coarsest)

    def _aim(self, wanted: float) -> float:
        """Follow the line, in logarithms, through the two tries that came nearest."""
        logs = ((math.log(step), math.log(size / wanted)) for step, size in self._tried)
        (step, excess), *others = sorted(logs, key=lambda point: abs(point[1]))
        slopes = ((other - excess) / (at - step) for at, other in others if abs(at - step) > 0.02)
        move = -excess / min(next(slopes, -1), -0.02)
        while any(abs(math.log(tried) - step - move) < 1e-4 for tried, _ in self._tried):  # that would teach nothing
            move += math.copysign(0.3 * abs(move) + 0.001, move)
        return math.exp(min(step + min(max(move, -4), 4), 709))
