//! Reporting on training: to the terminal, and to TensorBoard.

use std::path::Path;
use std::time::{Duration, Instant};

use flowstone::{Bytes, Model, Result, Tensor};
use flowstone_formats::proto::event::What;
use flowstone_formats::proto::session_log::SessionStatus;
use flowstone_formats::proto::summary::{Value, value};
use flowstone_formats::proto::{SessionLog, Summary};
use flowstone_formats::{Codec, decode_message};
use flowstone_ops_training::EventWriter;
use indicatif::{ProgressBar, ProgressStyle};

use crate::terminal::{inline, say};

const BAR_PERIOD: Duration = Duration::from_millis(200);
const LINE_PERIOD: Duration = Duration::from_secs(5);
/// The loss that is shown is an average over about this many steps.
const SMOOTHING: u64 = 20;

pub(super) struct Progress<'a> {
    model: &'a Model,
    events: EventWriter,
    bar: ProgressBar,
    first: u64,
    step: u64,
    loss: Option<f64>,
    start: Instant,
    drawn: Instant,
    printed: (Instant, u64),
}

impl<'a> Progress<'a> {
    pub(super) fn start(
        model: &'a Model,
        folder: &Path,
        first: u64,
        last: Option<u64>,
    ) -> Result<Self> {
        let events = EventWriter::create(folder, "")?;
        let graph = model.session().graph().read().to_def().encode()?;
        events.write(first as i64, What::GraphDef(graph.into()))?;
        // This makes TensorBoard forget the later steps of a run that was killed.
        let restart = SessionLog { status: SessionStatus::Start.into(), ..Default::default() };
        events.write(first.saturating_add(1) as i64, What::SessionLog(restart))?;
        let (bar, template) = match last {
            Some(last) => {
                (ProgressBar::new(last.saturating_sub(first)), "{bar:20} {eta:>3}  {wide_msg}")
            }
            None => (ProgressBar::no_length(), "{spinner} {wide_msg}"),
        };
        bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        let now = Instant::now();
        Ok(Progress {
            model,
            events,
            bar,
            first,
            step: first,
            loss: None,
            start: now,
            drawn: now,
            printed: (now, first),
        })
    }

    /// Takes note of a step, and of the summaries that it fetched, if it did.
    pub(super) fn advance(
        &mut self,
        step: u64,
        loss: Option<f64>,
        summaries: Option<&[Tensor]>,
    ) -> Result<()> {
        let (taken, now) = (step - self.first, Instant::now());
        let average = self.loss.unwrap_or_default();
        self.loss = loss.map(|loss| average + (loss - average) / taken.min(SMOOTHING) as f64);
        self.step = step;
        summaries.map(|summaries| self.summarize(loss, summaries)).transpose()?;
        if taken == 1 || self.bar.is_hidden() && now - self.printed.0 >= LINE_PERIOD {
            self.printed = (now, step);
            self.bar.suspend(|| say(self.line()))?;
        } else if now - self.drawn >= BAR_PERIOD {
            self.drawn = now;
            self.bar.set_position(taken);
            self.bar.set_message(self.line());
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.bar.finish_and_clear();
        if self.printed.1 == self.step { Ok(()) } else { say(self.line()) }
    }

    fn steps_per_second(&self) -> f64 {
        (self.step - self.first) as f64 / self.start.elapsed().as_secs_f64()
    }

    fn line(&self) -> String {
        let loss = self.loss.map(|loss| match loss.abs() {
            1e-3..1e6 | 0.0 => format!("  loss {loss:.5}"),
            _ => format!("  loss {loss:.3e}"),
        });
        let mut line = format!(
            "step {}{}  {:.1} steps/s",
            self.step,
            loss.unwrap_or_default(),
            self.steps_per_second()
        );
        for queue in self.model.session().metrics().queues {
            let capacity =
                queue.capacity.map(|capacity| format!("/{capacity}")).unwrap_or_default();
            line += &format!("  {} {}{capacity}", inline(&queue.name), queue.depth);
        }
        line
    }

    fn summarize(&self, loss: Option<f64>, fetched: &[Tensor]) -> Result<()> {
        let mut values = Vec::new();
        for encoded in fetched {
            values.extend(decode_message::<Summary>(encoded.to_scalar::<Bytes>()?)?.value);
        }
        for (tag, number) in [("loss", loss), ("global_step/sec", Some(self.steps_per_second()))] {
            let own = number.filter(|_| values.iter().all(|value| value.tag != tag));
            let own = own.map(|number| Some(value::Value::SimpleValue(number as f32)));
            values.extend(own.map(|value| Value { tag: tag.into(), value, ..Default::default() }));
        }
        self.events.write(self.step as i64, What::Summary(Summary { value: values }))
    }
}
