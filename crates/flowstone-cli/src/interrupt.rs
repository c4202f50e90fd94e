//! Ctrl-C.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{process, thread};

use flowstone::Cancellation;

/// What shells report for a command that SIGINT ended.
pub(crate) const EXIT_CODE: u8 = 130;
/// A run gets this long to end by itself and say where it was. Loading and long kernels can't.
const GRACE: Duration = Duration::from_millis(500);

static TOKEN: LazyLock<Cancellation> = LazyLock::new(Cancellation::new);
static IS_DEFERRED: AtomicBool = AtomicBool::new(false);

/// The token that Ctrl-C cancels.
pub(crate) fn token() -> &'static Cancellation {
    &TOKEN
}

/// From now on the command has results to write, so only a second Ctrl-C ends it at once.
pub(crate) fn defer_exit() {
    IS_DEFERRED.store(true, SeqCst);
}

pub(crate) fn watch() {
    // This fails only when an earlier command in this process has set the same handler.
    let _ = ctrlc::set_handler(|| {
        if !TOKEN.is_cancelled() {
            TOKEN.cancel();
            thread::sleep(GRACE);
            if IS_DEFERRED.load(SeqCst) {
                return;
            }
        }
        process::exit(EXIT_CODE.into());
    });
}
