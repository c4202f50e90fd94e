//! Mutexes, from which TensorFlow builds its critical sections.

use std::sync::{Arc, Weak};

use flowstone_runtime::prelude::*;

use crate::monitor::{Line, Monitor, Progress, Protocol};
use crate::naming::{self, Unnamed};
use crate::nested::container;

pub(crate) fn register(registry: &mut Registry) {
    registry.op("MutexV2").effects(Effects::Reads).shape(shape::scalar).kernel(Cpu, [], handle);
    registry.op("MutexLock").effects(Effects::Blocks).shape(shape::scalar).compute([], lock);
    registry
        .op("ConsumeMutexLock")
        .compute([], |ctx| container::<Held>(&ctx.take_input(0)).map(drop));
}

struct Mutex {
    name: String,
}

impl Protocol for Mutex {
    /// Whether it is locked.
    type State = bool;
    type Request = Weak<Monitor<Mutex>>;

    fn kind(&self) -> &'static str {
        "Mutex"
    }

    fn line(_: &Self::Request) -> Line {
        Line::Consumers
    }

    fn advance(&self, locked: &mut bool, _: &mut Self::Request) -> Result<Progress> {
        Ok(if std::mem::replace(locked, true) { Progress::Stuck } else { Progress::Done })
    }

    fn deliver(&self, mutex: Self::Request, ctx: &mut Context<'_>) -> Result<()> {
        ctx.set_output(0, Variant::new(Held(mutex)).into())
    }

    fn describe(&self, _: &bool, _: &Self::Request) -> String {
        format!("to lock Mutex '{}'", self.name)
    }
}

/// The lock is held until the last tensor with this value is gone, so a failed run releases it.
struct Held(Weak<Monitor<Mutex>>);

impl VariantValue for Held {
    fn kind(&self) -> &'static str {
        "mutex lock"
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        if let Some(mutex) = self.0.upgrade() {
            mutex.update(|locked| *locked = false);
        }
    }
}

fn handle(node: &Build<'_>) -> Result<impl Kernel + use<>> {
    let shared = naming::handle(node, Unnamed::AfterNode)?;
    let is_anonymous = naming::is_anonymous(node)?;
    Ok(move |ctx: &mut Context<'_>| {
        let handle =
            if is_anonymous { ResourceHandle::new("", ctx.node_name()) } else { shared.clone() };
        ctx.set_output(0, handle.into())
    })
}

fn lock(ctx: &mut Context<'_>) -> Result<()> {
    let handle = ctx.handle(0)?;
    let create = || Ok(Monitor::<Mutex>::new(Mutex { name: handle.name().into() }, false));
    let mutex = handle.get_or_create(create)?;
    let request = Arc::downgrade(&mutex);
    mutex.run(request, ctx)
}

#[cfg(test)]
mod tests {

    use super::*;
    use crate::testing::Script;

    #[test]
    fn a_lock_lasts_until_it_is_consumed() {
        let mut script = Script::default();
        let mutex = script.apply("MutexV2", &[]);
        let first = script.apply("MutexLock", &[mutex]);
        script.apply("ConsumeMutexLock", &[first]);
        let second = script.apply("MutexLock", &[mutex]);
        assert_eq!(script.run(&[]), Ok(vec![]));
        script.apply("MutexLock", &[mutex]);
        script.apply("ConsumeMutexLock", &[second]);
        script.assert_fails(Code::FailedPrecondition, "to lock Mutex 'MutexV2'");
    }
}
