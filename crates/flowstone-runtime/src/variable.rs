//! Variables, as V1 references and V2 resources share them.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use flowstone_tensor::{
    DType, Error, PartialShape, Resource, Result, Tensor, VariantValue, ensure, error,
};
use parking_lot::Mutex;

/// A tensor that runs can change. Readers share its buffer, and a write copies it only while one
/// of them still holds it.
pub struct Variable {
    name: String,
    dtype: DType,
    declared: PartialShape,
    state: Mutex<Storage>,
    version: AtomicU64,
}

#[derive(Default)]
struct Storage {
    value: Option<Tensor>,
    /// Receives the last value of this storage when an assignment of another size replaces it.
    retired: Option<Arc<OnceLock<Tensor>>>,
}

impl Variable {
    /// An uninitialised variable; `name` is for messages.
    pub fn new(name: &str, dtype: DType) -> Variable {
        Variable::with_shape(name, dtype, PartialShape::UNKNOWN)
    }

    /// An uninitialised variable whose node declares a shape.
    pub fn with_shape(name: &str, dtype: DType, declared: PartialShape) -> Variable {
        let (state, version) = Default::default();
        Variable { name: name.into(), dtype, declared, state, version }
    }

    /// The shape that a validating assignment expects while there is no value.
    pub fn declared_shape(&self) -> &PartialShape {
        &self.declared
    }

    /// The name that messages use.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The type of its values.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// A number that changes with every write, and on deletion.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Whether it has a value.
    pub fn is_initialized(&self) -> bool {
        self.state.lock().value.is_some()
    }

    /// The current value; `FAILED_PRECONDITION` if there is none.
    #[inline]
    pub fn read(&self) -> Result<Tensor> {
        self.state.lock().value.clone().ok_or_else(|| self.uninitialized())
    }

    /// Replaces the value, without copying it.
    pub fn assign(&self, value: Tensor) -> Result<()> {
        let (expected, actual) = (self.dtype, value.dtype());
        ensure!(actual == expected, "variable {} is {expected}, but got {actual}", self.name);
        let storage = &mut *self.state.lock();
        let len = value.len();
        if let Some(old) = storage.value.replace(value).filter(|old| old.len() != len)
            && let Some(retired) = storage.retired.take()
        {
            retired.get_or_init(|| old);
        }
        self.touch();
        Ok(())
    }

    /// Moves the value to other memory, if there is one. That doesn't count as a write.
    #[doc(hidden)]
    pub fn relocate(&self, copy: impl FnOnce(&Tensor) -> Result<Tensor>) -> Result<()> {
        let mut storage = self.state.lock();
        storage.value.as_mut().map_or(Ok(()), |value| copy(value).map(|copy| *value = copy))
    }

    /// Changes the value under the variable's lock; `FAILED_PRECONDITION` if there is none.
    #[inline]
    pub fn update<T>(&self, change: impl FnOnce(&mut Tensor) -> Result<T>) -> Result<T> {
        let mut storage = self.state.lock();
        let value = storage.value.as_mut().ok_or_else(|| self.uninitialized())?;
        self.touch();
        change(value)
    }

    /// Changes several variables under all their locks, as an optimiser does. If one is listed
    /// twice, its first entry is the one that is kept.
    pub fn update_all(
        variables: &[Arc<Variable>],
        change: &mut dyn FnMut(&mut [Tensor]) -> Result<()>,
    ) -> Result<()> {
        // One global order of locking prevents deadlock.
        let mut distinct: Vec<_> = variables.iter().collect();
        distinct.sort_by_key(|variable| Arc::as_ptr(variable));
        distinct.dedup_by_key(|variable| Arc::as_ptr(variable));
        let mut guards: Vec<_> = distinct.iter().map(|variable| variable.state.lock()).collect();
        let place =
            |v: &Arc<Variable>| distinct.partition_point(|d| Arc::as_ptr(d) < Arc::as_ptr(v));
        let read =
            |v: &Arc<Variable>| guards[place(v)].value.clone().ok_or_else(|| v.uninitialized());
        let mut values = variables.iter().map(read).collect::<Result<Vec<_>>>()?;
        guards.iter_mut().for_each(|guard| guard.value = None);
        let result = change(&mut values);
        for (variable, value) in variables.iter().zip(values) {
            guards[place(variable)].value.get_or_insert(value);
            variable.touch();
        }
        result
    }

    fn touch(&self) {
        // Writers hold the lock, so this needs no locked instruction.
        self.version.store(self.version.load(Ordering::Relaxed) + 1, Ordering::Release);
    }

    fn uninitialized(&self) -> Error {
        error!(FailedPrecondition, "Attempting to use uninitialized value {}", self.name)
    }
}

impl Resource for Variable {
    fn kind(&self) -> &'static str {
        "Variable"
    }

    fn on_delete(&self) {
        let _writing = self.state.lock();
        self.touch();
    }
}

/// What `Identity` makes of a V1 variable. In TensorFlow it shares the variable's buffer, so it
/// sees later writes, until one changes the size.
pub(crate) struct Alias {
    variable: Arc<Variable>,
    retired: Arc<OnceLock<Tensor>>,
}

impl Alias {
    pub(crate) fn new(variable: Arc<Variable>) -> Result<Alias> {
        let mut storage = variable.state.lock();
        storage.value.as_ref().ok_or_else(|| variable.uninitialized())?;
        let retired = storage.retired.get_or_insert_default().clone();
        drop(storage);
        Ok(Alias { variable, retired })
    }

    pub(crate) fn read(&self) -> Result<Tensor> {
        let current = self.variable.read();
        self.retired.get().cloned().map_or(current, Ok)
    }
}

impl VariantValue for Alias {
    fn kind(&self) -> &'static str {
        "variable alias"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_follows_writes_until_the_size_changes() {
        let variable = Arc::new(Variable::new("v", DType::I32));
        variable.assign([1].into()).unwrap();
        let alias = Alias::new(variable.clone()).unwrap();
        variable.assign([2].into()).unwrap();
        assert_eq!(alias.read(), Ok([2].into()));
        variable.assign([3, 4].into()).unwrap();
        assert_eq!(alias.read(), Ok([2].into()));
    }

    #[test]
    fn a_variable_listed_twice_does_not_deadlock() {
        let variable = Arc::new(Variable::new("v", DType::I32));
        variable.assign(1.into()).unwrap();
        let mut change = |values: &mut [Tensor]| {
            values[0] = 5.into();
            Ok(())
        };
        Variable::update_all(&[variable.clone(), variable.clone()], &mut change).unwrap();
        assert_eq!(variable.read(), Ok(5.into()));
    }
}
