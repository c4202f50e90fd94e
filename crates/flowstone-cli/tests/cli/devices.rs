//! `flowstone devices`, and the flags that choose one.

use super::{Outcome, command, in_repository, repository};

const DIGIT: &str = "examples/digits/model --input image=examples/digits/seven.png --json";

fn has_gpu() -> bool {
    in_repository("devices --json").json()["gpus"] != serde_json::json!([])
}

#[test]
fn a_model_gives_its_answer_on_the_gpu_within_the_limit() {
    if !has_gpu() {
        return;
    }
    let outputs = in_repository(&format!("run {DIGIT} --device gpu")).json();
    assert_eq!(outputs["outputs"]["digit"]["values"], serde_json::json!([7]));
    let report = in_repository(&format!("bench {DIGIT} --device gpu --runs 2")).json();
    assert!(report["gpu"]["kernels"].as_f64().unwrap() >= 3.0, "{report}");
    assert!(report["gpu"]["submissions"].as_f64().unwrap() <= 2.0, "{report}");
    let refused = in_repository(&format!("run {DIGIT} --device gpu --gpu-memory-limit 1k"));
    assert!(
        refused.code == 1 && refused.errors.contains("RESOURCE_EXHAUSTED"),
        "{}",
        refused.errors
    );
}

#[test]
fn the_built_in_benchmark_crosses_once_each_way() {
    if has_gpu() {
        let row = &in_repository("devices --bench mlp --json").json()["models"][0];
        assert_eq!((row["uploads"].as_u64(), row["downloads"].as_u64()), (Some(1), Some(1)));
        assert!(row["difference"].as_f64().unwrap() < 1e-4, "{row}");
    }
    assert!(in_repository("devices --bench vgg").errors.contains("got 'vgg'"));
}

#[test]
#[cfg(target_os = "linux")]
fn without_a_driver_only_asking_for_a_gpu_fails() {
    for (device, code, said) in
        [("cpu", 0, ""), ("auto", 0, ""), ("gpu", 1, "no GPU"), ("tpu", 1, "FLOWSTONE_DEVICE")]
    {
        let mut command = command(repository(), &format!("run {DIGIT}"));
        command.env("FLOWSTONE_DEVICE", device).env("VK_ICD_FILENAMES", "none.json");
        let outcome = Outcome::of(command);
        assert!(
            outcome.code == code && outcome.errors.contains(said),
            "{device}: {}",
            outcome.errors
        );
    }
}
