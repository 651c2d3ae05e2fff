//! The sentence that states what a pair of confidence intervals supports.

use super::statistics::{Interval, MIN_ROUND_COUNT, Ratio};

/// An interval within this distance of 1 shows that there is no difference worth a decision.
const EQUIVALENCE_PERCENT: f64 = 2.0;

enum Comparison {
    Equivalent,
    Above,
    Below,
    Inconclusive,
}

fn classify_interval(Interval { low, high }: Interval) -> Comparison {
    let tolerance = EQUIVALENCE_PERCENT / 100.0;
    if low >= 1.0 - tolerance && high <= 1.0 + tolerance {
        Comparison::Equivalent
    } else if low > 1.0 {
        Comparison::Above
    } else if high < 1.0 {
        Comparison::Below
    } else {
        Comparison::Inconclusive
    }
}

/// Follows the allocator's name.
pub fn format_verdict(speed: Ratio, memory: Ratio, baseline: &str) -> String {
    let (Some(speed_interval), Some(memory_interval)) = (speed.interval, memory.interval) else {
        return format!("needs at least {MIN_ROUND_COUNT} runs to be told from {baseline}");
    };
    let speed_clause = match classify_interval(speed_interval) {
        Comparison::Equivalent => format!("is within {EQUIVALENCE_PERCENT}% of {baseline}'s speed"),
        Comparison::Above => format!("is {:.2} times as fast as {baseline}", speed.estimate),
        Comparison::Below => format!(
            "takes {:.2} times as long as {baseline}",
            speed.estimate.recip()
        ),
        Comparison::Inconclusive => format!("is within the noise of {baseline}"),
    };
    let percent = 100.0 * (memory.estimate - 1.0).abs();
    let memory_clause = match classify_interval(memory_interval) {
        Comparison::Equivalent => format!("the same within {EQUIVALENCE_PERCENT}%"),
        Comparison::Above => format!("{percent:.1}% higher"),
        Comparison::Below => format!("{percent:.1}% lower"),
        Comparison::Inconclusive => "within the noise".into(),
    };
    format!("{speed_clause}, and its peak memory is {memory_clause}")
}

/// Whether more precise measurements could change the verdict on `speed`.
pub fn is_inconclusive(speed: Ratio) -> bool {
    matches!(
        speed.interval.map(classify_interval),
        Some(Comparison::Inconclusive)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_difference_is_stated_only_if_the_interval_excludes_one() {
        let make_ratio = |low: f64, high| Ratio {
            estimate: low.midpoint(high),
            interval: Some(Interval { low, high }),
        };
        let cases = [
            (1.1, 1.3, "is 1.20 times as fast as base", "20.0% higher"),
            (0.4, 0.6, "takes 2.00 times as long as base", "50.0% lower"),
            (0.99, 1.5, "is within the noise of base", "within the noise"),
            (
                1.005,
                1.015,
                "is within 2% of base's speed",
                "the same within 2%",
            ),
        ];
        for (low, high, speed_clause, _) in cases {
            for (memory_low, memory_high, _, memory_clause) in cases {
                assert_eq!(
                    format_verdict(
                        make_ratio(low, high),
                        make_ratio(memory_low, memory_high),
                        "base"
                    ),
                    format!("{speed_clause}, and its peak memory is {memory_clause}")
                );
            }
        }
    }
}
