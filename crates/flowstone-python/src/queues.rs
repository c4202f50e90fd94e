//! A handle to a queue, and the threads that fill queues.

use flowstone::{QueueRunner, Result, Tensor};
use pyo3::prelude::*;

use crate::array::{exportable, to_python, to_tensor};
use crate::errors::{Failure, Outcome};
use crate::interrupt::interruptible;
use crate::session::Session;

#[pyclass(frozen, module = "flowstone._native")]
pub(crate) struct Queue {
    queue: flowstone::Queue,
    name: String,
}

#[pymethods]
impl Queue {
    #[new]
    fn new(py: Python<'_>, session: &Session, name: String) -> Outcome<Queue> {
        session.session.graph().read().output_named(&name).map_err(Failure::Argument)?;
        Ok(Queue { queue: py.detach(|| session.session.queue(&name))?, name })
    }

    fn dtypes(&self) -> Vec<&'static str> {
        self.queue.dtypes().iter().map(|dtype| dtype.name()).collect()
    }

    fn put(
        &self,
        py: Python<'_>,
        components: Vec<Bound<'_, PyAny>>,
        many: bool,
        timeout: Option<f64>,
    ) -> Outcome<()> {
        let typed = components.iter().zip(self.queue.dtypes());
        let lent = typed.map(|(value, &dtype)| to_tensor(value, dtype, &self.name));
        let lent = lent.collect::<Outcome<Vec<_>>>()?;
        interruptible(py, timeout, |options| {
            let own = lent.into_iter().map(Tensor::into_unique).collect::<Result<_>>()?;
            let queue = self.queue.with_options(options.clone());
            if many { queue.enqueue_batch(own) } else { queue.enqueue(own) }
        })
    }

    /// One element, or `count` of them: exactly so many if `whole`. Nothing at the end.
    fn take<'py>(
        &self,
        py: Python<'py>,
        count: Option<usize>,
        whole: bool,
        timeout: Option<f64>,
    ) -> Outcome<Option<Vec<Bound<'py, PyAny>>>> {
        let taken = interruptible(py, timeout, |options| {
            let queue = self.queue.with_options(options.clone());
            let taken = match count {
                None => queue.dequeue(),
                Some(count) if whole => queue.dequeue_whole_batch(count),
                Some(count) => queue.dequeue_batch(count),
            };
            taken?
                .map(|components| {
                    components.into_iter().map(exportable).collect::<Result<Vec<_>>>()
                })
                .transpose()
        })?;
        taken
            .map(|components| {
                components.into_iter().map(|value| to_python(py, value, true)).collect()
            })
            .transpose()
    }

    fn size(&self) -> usize {
        self.queue.size()
    }

    fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    fn close(&self, py: Python<'_>, cancel: bool) -> Outcome<()> {
        if cancel {
            self.queue.abort(None);
        }
        interruptible(py, None, |options| self.queue.with_options(options.clone()).close())
    }
}

#[pyclass(frozen, module = "flowstone._native")]
pub(crate) struct Coordinator(flowstone::Coordinator);

#[pymethods]
impl Coordinator {
    #[new]
    fn new(
        py: Python<'_>,
        session: &Session,
        runners: Option<Vec<(String, Vec<String>)>>,
    ) -> Outcome<Coordinator> {
        let runners = match (runners, &session.model) {
            (Some(given), _) => {
                given.into_iter().map(|(queue, ops)| QueueRunner::new(queue, ops)).collect()
            }
            (None, Some(model)) => model.queue_runners()?,
            (None, None) => vec![],
        };
        Ok(Coordinator(py.detach(|| flowstone::Coordinator::start(&session.session, &runners))?))
    }

    fn should_stop(&self) -> bool {
        self.0.should_stop()
    }

    fn request_stop(&self) {
        self.0.request_stop();
    }

    fn join(&self, py: Python<'_>) -> Outcome<()> {
        Ok(py.detach(|| self.0.join())?)
    }
}
