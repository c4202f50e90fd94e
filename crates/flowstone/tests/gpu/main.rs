//! The GPU against the CPU. Without a driver these tests pass unrun, unless `FLOWSTONE_TEST_GPU`
//! is set, as it is in CI.

mod kernels;
mod placement;
mod state;

use flowstone::{DType, DeviceChoice, GpuMetrics, Graph, Output, PartialShape, Result};
use flowstone::{Session, SessionOptions, Tensor};

fn has_gpu() -> bool {
    let found = !flowstone::gpus().is_empty();
    assert!(found || std::env::var_os("FLOWSTONE_TEST_GPU").is_none(), "no GPU was found");
    found
}

fn options(device: DeviceChoice) -> SessionOptions {
    let mut options = SessionOptions::default();
    options.device = Some(device);
    options
}

fn session(graph: &Graph, device: DeviceChoice) -> Session {
    Session::with_options(graph.clone(), options(device)).unwrap()
}

fn run(session: &Session, feeds: &[(Output, Tensor)], fetches: &[Output]) -> Result<Vec<Tensor>> {
    let (names, values): (Vec<_>, Vec<_>) = feeds.iter().cloned().unzip();
    session.run_plan(&*session.prepare(&names, fetches, &[])?, values, &Default::default())
}

fn metrics(session: &Session) -> GpuMetrics {
    session.metrics().gpu.unwrap()
}

/// Values between -1.5 and 1.6.
fn array(dims: &[usize], seed: usize) -> Tensor {
    let values =
        (seed..).take(dims.iter().product()).map(|i| (i * 7919 % 613) as f32 / 200.0 - 1.5);
    Tensor::from_slice(dims, &values.collect::<Vec<_>>()).unwrap()
}

fn input(graph: &mut Graph, name: &str) -> Output {
    graph.placeholder(name, DType::F32, PartialShape::UNKNOWN).unwrap()
}

#[test]
fn a_session_has_a_gpu_only_if_asked_and_auto_skips_software() {
    let open = |device| Session::with_options(Graph::new(), options(device));
    let has_one = |device| open(device).unwrap().metrics().gpu.is_some();
    assert!(!has_one(DeviceChoice::Cpu));
    assert_eq!(has_one(DeviceChoice::Auto), flowstone::gpus().iter().any(|gpu| !gpu.is_software));
    match has_gpu() {
        true => assert!(has_one(DeviceChoice::Gpu)),
        false => {
            assert_eq!(open(DeviceChoice::Gpu).err().unwrap().code(), flowstone::Code::Unavailable)
        }
    }
}
