//! Every optimisation level gives the answers of `OptLevel::None`.

mod program;

use flowstone::{OptLevel, Result, RunOptions, Session, SessionOptions, Tensor};
use flowstone_runtime::testing::assert_close;
use program::{Program, random_program};
use proptest::test_runner::{RngAlgorithm, TestRng};

/// Runs three times, so that later runs meet the variables and native code that earlier ones left.
fn results(program: &Program, level: OptLevel) -> Result<(Vec<Tensor>, String)> {
    let mut options = SessionOptions::default();
    options.opt = Some(level);
    let (session, options) =
        (Session::with_options(program.graph.clone(), options)?, RunOptions::default());
    session.run_plan(&*session.prepare(&[], &[], &program.init)?, vec![], &options)?;
    let (feeds, values): (Vec<_>, Vec<_>) = program.feeds.iter().cloned().unzip();
    let (plan, mut results) = (session.prepare(&feeds, &program.fetches, &[])?, Vec::new());
    for _ in 0..3 {
        results.extend(session.run_plan(&plan, values.clone(), &options)?);
    }
    Ok((results, plan.describe()))
}

/// `FLOWSTONE_TEST_GRAPHS` sets how many graphs are tried.
#[test]
fn random_graphs_agree_at_every_level() {
    let count = std::env::var("FLOWSTONE_TEST_GRAPHS").map_or(150, |count| count.parse().unwrap());
    let mut compiled = 0;
    for seed in 0..count as u64 {
        let bytes = [seed.to_le_bytes(); 4].concat();
        let program =
            random_program(&mut TestRng::from_seed(RngAlgorithm::ChaCha, &bytes)).unwrap();
        let (expected, _) =
            results(&program, OptLevel::None).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
        for level in [OptLevel::Graph, OptLevel::JitAlways] {
            println!("seed {seed} at {level:?}");
            let (actual, plan) = results(&program, level).unwrap();
            assert!(!plan.contains("Cranelift"), "{plan}");
            compiled += usize::from(plan.contains("(native code"));
            for (actual, expected) in actual.iter().zip(&expected) {
                match expected.dtype().is_float() {
                    true => assert_close(actual, expected, 1e-5),
                    false => assert_eq!(actual, expected),
                }
            }
        }
    }
    assert!(
        !cfg!(feature = "jit") || compiled > count / 5,
        "only {compiled} graphs had a native loop"
    );
}
