//! Resources by container and name.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use flowstone_tensor::ResourceHandle;
use parking_lot::RwLock;

/// What an empty `container` attribute means.
const DEFAULT_CONTAINER: &str = "localhost";

/// The named resources of a session, or of one step. Dropping it deletes them.
#[derive(Default)]
pub struct ResourceManager {
    containers: RwLock<BTreeMap<String, BTreeMap<String, ResourceHandle>>>,
}

impl ResourceManager {
    /// The one handle for this name, whether or not a resource is behind it yet.
    pub fn handle(&self, container: &str, name: &str) -> ResourceHandle {
        let container = or_default(container);
        self.find(container, name).unwrap_or_else(|| {
            let mut containers = self.containers.write();
            let place = containers.entry(container.into()).or_default().entry(name.into());
            place.or_insert_with(|| ResourceHandle::new(container, name)).clone()
        })
    }

    /// The handle for this name, if one was ever made.
    pub fn find(&self, container: &str, name: &str) -> Option<ResourceHandle> {
        self.containers.read().get(or_default(container))?.get(name).cloned()
    }

    /// A name that no other resource has, for one that is private to its kernel: `_3_queue`.
    pub fn private_name(node_name: &str) -> String {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        format!("_{}_{node_name}", NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// Deletes a resource and forgets its name, so that a loop which makes many doesn't grow.
    /// Handles to it are no longer joined to later ones of that name.
    pub fn forget(&self, container: &str, name: &str) {
        let mut containers = self.containers.write();
        let handle = containers.get_mut(or_default(container)).and_then(|names| names.remove(name));
        drop(containers);
        handle.inspect(|handle| _ = handle.replace(None));
    }

    /// Every handle, by container and name.
    pub fn handles(&self) -> Vec<ResourceHandle> {
        self.containers.read().values().flat_map(BTreeMap::values).cloned().collect()
    }

    /// Deletes every resource in a container. Its ops make new ones when they next run.
    pub fn reset(&self, container: &str) {
        let handles = self.handles().into_iter();
        for handle in handles.filter(|handle| handle.container() == or_default(container)) {
            handle.replace(None);
        }
    }

    pub(crate) fn clear(&self) {
        self.handles().iter().for_each(|handle| _ = handle.replace(None));
    }
}

impl Drop for ResourceManager {
    fn drop(&mut self) {
        if !self.containers.get_mut().is_empty() {
            self.clear();
        }
    }
}

fn or_default(container: &str) -> &str {
    if container.is_empty() { DEFAULT_CONTAINER } else { container }
}
