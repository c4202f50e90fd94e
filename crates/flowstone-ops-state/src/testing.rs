//! What this crate's tests share.

use proptest::test_runner::{Config, RngSeed};

/// Settings under which a property test is quick and repeats itself.
pub(crate) fn seeded() -> Config {
    Config {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}
