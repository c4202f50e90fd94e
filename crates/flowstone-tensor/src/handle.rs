//! Handles to stateful objects: variables, queues, tables.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::{Result, error};

/// State that outlives a kernel call, and that graphs reach through a [`ResourceHandle`].
pub trait Resource: Any + Send + Sync {
    /// What it is, for messages: `"FIFOQueue"`.
    fn kind(&self) -> &'static str;

    /// Called when the resource is deleted, its container is reset or its session closes.
    /// Runs that wait on it must be woken.
    fn on_delete(&self) {}
}

/// A named place that may hold a [`Resource`]. Like a name in TensorFlow, it stays valid when the
/// resource is deleted or created anew; unlike one, following it takes no lookup.
#[derive(Clone, Default)]
pub struct ResourceHandle(Option<Arc<Slot>>);

struct Slot {
    container: String,
    name: String,
    resource: RwLock<Option<Arc<dyn Resource>>>,
}

impl ResourceHandle {
    /// A new, empty place. Only a resource manager makes equal names share one.
    pub fn new(container: &str, name: &str) -> ResourceHandle {
        let (container, name) = (container.to_owned(), name.to_owned());
        ResourceHandle(Some(Arc::new(Slot { container, name, resource: RwLock::new(None) })))
    }

    /// A place of its own that holds `resource`, which lives as long as a handle does.
    pub fn anonymous(name: &str, resource: Arc<dyn Resource>) -> ResourceHandle {
        let handle = ResourceHandle::new("", name);
        handle.replace(Some(resource));
        handle
    }

    /// The container's name.
    pub fn container(&self) -> &str {
        self.0.as_ref().map_or("", |slot| &slot.container)
    }

    /// The name within the container.
    pub fn name(&self) -> &str {
        self.0.as_ref().map_or("", |slot| &slot.name)
    }

    /// The resource, of whatever type, if it exists.
    #[inline]
    pub fn resource(&self) -> Option<Arc<dyn Resource>> {
        self.0.as_ref()?.resource.read().clone()
    }

    /// The resource; `NOT_FOUND` if there is none, `INVALID_ARGUMENT` if it is of another type.
    #[inline]
    pub fn get<T: Resource>(&self) -> Result<Arc<T>> {
        let missing = || error!(NotFound, "Resource {self} does not exist");
        self.downcast(self.resource().ok_or_else(missing)?)
    }

    /// The resource, made by `create` if there is none.
    pub fn get_or_create<T: Resource>(&self, create: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let (Some(slot), None) = (&self.0, self.resource()) else { return self.get() };
        let mut place = slot.resource.write();
        let resource = match &*place {
            Some(raced) => raced.clone(),
            None => place.insert(Arc::new(create()?)).clone(),
        };
        self.downcast(resource)
    }

    /// Puts a resource here, or deletes it with `None`. Returns whether there was one before.
    pub fn replace(&self, resource: Option<Arc<dyn Resource>>) -> bool {
        let Some(slot) = &self.0 else { return false };
        let old = std::mem::replace(&mut *slot.resource.write(), resource);
        old.inspect(|old| old.on_delete()).is_some()
    }

    #[inline]
    fn downcast<T: Resource>(&self, resource: Arc<dyn Resource>) -> Result<Arc<T>> {
        let kind = resource.kind();
        (resource as Arc<dyn Any + Send + Sync>).downcast().map_err(|_| {
            let wanted = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
            let wanted = wanted.trim_end_matches('>');
            error!(InvalidArgument, "Resource {self} is a {kind}, but a {wanted} was expected")
        })
    }
}

impl PartialEq for ResourceHandle {
    fn eq(&self, other: &ResourceHandle) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl fmt::Display for ResourceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.container(), self.name())
    }
}

impl fmt::Debug for ResourceHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
