//! Eager execution, `TFE_*`: ops that run at once, with no graph.

mod context;
mod handle;
mod op;

pub(crate) use op::TFE_Op;

use crate::prelude::*;

/// Fails unless `name` is empty or fits the one device that there is.
fn check_device(name: &str) -> Result<()> {
    let fits = |part: &str| {
        let part = part.strip_prefix("device:").unwrap_or(part).to_ascii_lowercase();
        matches!(&*part, "" | "job:localhost" | "replica:0" | "task:0" | "cpu" | "cpu:0" | "cpu:*")
    };
    ensure!(
        name.split('/').all(fits),
        "unknown device '{name}': there is only {:?}",
        crate::messages::CPU
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cpu_is_a_device() {
        for name in
            ["", "CPU:0", "/cpu:0", "/device:CPU:*", "/job:localhost/replica:0/task:0/device:CPU:0"]
        {
            assert_eq!(check_device(name), Ok(()));
        }
        for name in ["GPU:0", "/device:CPU:1", "/job:ps/device:CPU:0", "anything"] {
            assert!(check_device(name).unwrap_err().message().contains(name));
        }
    }
}
