"""Estimates of ratios with confidence intervals. They assume no distribution, as outliers are common."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, median

CONFIDENCE = 0.95
# The smallest sample whose range reaches CONFIDENCE.
MIN_CONFIDENT_RUNS = math.ceil(1 - math.log2(1 - CONFIDENCE))


@dataclass(frozen=True, order=True)
class Ratio:
    """`confidence` is 0 if there is no interval, and then `low` and `high` equal `estimate`."""

    estimate: float
    low: float
    high: float
    confidence: float

    @staticmethod
    def without_interval(estimate: float) -> "Ratio":
        return Ratio(estimate, estimate, estimate, 0)

    def __str__(self) -> str:
        interval = f" [{self.low:.2f}, {self.high:.2f}]" if self.confidence else ""
        level = f" {self.confidence:.0%}" if 0 < self.confidence < CONFIDENCE else ""
        return f"{self.estimate:.2f}x{interval}{level}"


def estimate_ratio(ratios: Iterable[float]) -> Ratio:
    """The median, with the sign test's interval. Too few ratios for CONFIDENCE give their whole range."""
    ordered = sorted(ratios)
    count = len(ordered)
    # Of the 2**count equally likely sign patterns, this many put the median below ordered[index].
    index, pattern_count = 0, 1
    while (next_count := pattern_count + math.comb(count, index + 1)) * 2 / 2**count <= 1 - CONFIDENCE:
        index, pattern_count = index + 1, next_count
    # In logarithms, so that swapping the contenders gives the exact reciprocal.
    estimate = math.exp(median(map(math.log, ordered)))
    return Ratio(estimate, ordered[index], ordered[-1 - index], 1 - pattern_count * 2 / 2**count)


def combine_ratios(ratios: list[Ratio]) -> Ratio:
    """The geometric mean of independent ratios, whose margins add in quadrature."""
    estimate = math.exp(fmean(math.log(ratio.estimate) for ratio in ratios))
    if not (confidence := min(ratio.confidence for ratio in ratios)):
        return Ratio.without_interval(estimate)
    lower_margin = math.hypot(*(math.log(ratio.estimate / ratio.low) for ratio in ratios)) / len(ratios)
    upper_margin = math.hypot(*(math.log(ratio.high / ratio.estimate) for ratio in ratios)) / len(ratios)
    return Ratio(estimate, estimate / math.exp(lower_margin), estimate * math.exp(upper_margin), confidence)
