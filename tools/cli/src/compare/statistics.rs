//! Estimates of a ratio from measurements that were taken in pairs.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};
use statrs::statistics::Statistics;

/// With fewer rounds there is no confidence interval.
pub const MIN_ROUND_COUNT: usize = 4;
const CONFIDENCE: f64 = 0.95;
/// One value in this many is trimmed from each end, so that a disturbed run has little effect.
const TRIM_DIVISOR: usize = 5;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ratio {
    pub estimate: f64,
    pub interval: Option<Interval>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub low: f64,
    pub high: f64,
}

impl Ratio {
    /// The trimmed geometric mean of `ratios`, which must not be empty, with its Tukey-McLaughlin
    /// confidence interval.
    pub fn from_rounds(ratios: impl Iterator<Item = f64>) -> Self {
        let mut logarithms: Vec<f64> = ratios.map(f64::ln).collect();
        logarithms.sort_by(f64::total_cmp);
        let count = logarithms.len();
        let trimmed = &logarithms[count / TRIM_DIVISOR..count - count / TRIM_DIVISOR];
        let center = trimmed.mean();
        let interval = (count >= MIN_ROUND_COUNT).then(|| {
            let (min, max) = (trimmed[0], trimmed[trimmed.len() - 1]);
            let winsorized = logarithms.iter().map(|value| value.clamp(min, max));
            let standard_error =
                winsorized.std_dev() * (count as f64).sqrt() / trimmed.len() as f64;
            let distribution = StudentsT::new(0.0, 1.0, (trimmed.len() - 1) as f64)
                .expect("at least two values remain after trimming");
            let margin = standard_error * distribution.inverse_cdf(CONFIDENCE.midpoint(1.0));
            Interval {
                low: (center - margin).exp(),
                high: (center + margin).exp(),
            }
        });
        Self {
            estimate: center.exp(),
            interval,
        }
    }
}

/// `values` must not be empty.
pub fn get_median(values: impl Iterator<Item = f64>) -> f64 {
    statrs::statistics::Median::median(&statrs::statistics::Data::new(values.collect::<Vec<_>>()))
}

#[cfg(test)]
mod tests {
    use statrs::distribution::Normal;

    use super::*;

    #[test]
    fn an_outlier_changes_neither_estimate_nor_interval() {
        let [moderate, extreme] = [1.3, 100.0].map(|largest| {
            Ratio::from_rounds([1.18, 1.19, 1.2, 1.2, 1.21, 1.22, largest].into_iter())
        });
        assert!((extreme.estimate - 1.204).abs() < 0.001, "{extreme:?}");
        assert_eq!(format!("{moderate:?}"), format!("{extreme:?}"));
    }

    #[test]
    fn intervals_contain_the_true_ratio_at_the_stated_rate() {
        const TRUE_RATIO: f64 = 1.1;
        let noise = Normal::new(0.0, 0.2).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for round_count in [MIN_ROUND_COUNT, 7, 21] {
            let hits = (0..1000).filter(|_| {
                let ratios =
                    (0..round_count).map(|_| TRUE_RATIO * noise.inverse_cdf(random.f64()).exp());
                let Interval { low, high } = Ratio::from_rounds(ratios).interval.unwrap();
                (low..=high).contains(&TRUE_RATIO)
            });
            let hit_count = hits.count();
            assert!(
                (920..=975).contains(&hit_count),
                "{round_count} rounds: {hit_count}"
            );
        }
    }

    #[test]
    fn too_few_rounds_give_no_interval() {
        let ratio = Ratio::from_rounds([1.0, 2.0, 4.0].into_iter());
        assert!((ratio.estimate - 2.0).abs() < 1e-9 && ratio.interval.is_none());
    }
}
