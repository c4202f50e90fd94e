//! What all runs of a session share.

use std::sync::Arc;

use flowstone_tensor::{Budget, Result, error};

use crate::metrics::Counters;
use crate::{Cancellation, OptLevel, Registry, ResourceManager, SessionOptions};

pub(crate) struct Engine {
    pub(crate) registry: Arc<Registry>,
    pub(crate) options: SessionOptions,
    pub(crate) level: OptLevel,
    pub(crate) budget: Option<Arc<Budget>>,
    pub(crate) resources: ResourceManager,
    pub(crate) counters: Counters,
    pub(crate) closed: Cancellation,
}

impl Engine {
    pub(crate) fn new(registry: Arc<Registry>, options: SessionOptions) -> Result<Arc<Engine>> {
        flowstone_math::check_environment().map_err(|problem| error!(InvalidArgument, "{problem}"))?;
        Ok(Arc::new(Engine {
            registry,
            level: options.opt_level()?,
            budget: options.memory_limit.map(Budget::new),
            options,
            resources: ResourceManager::default(),
            counters: Counters::default(),
            closed: Cancellation::new(),
        }))
    }
}
