//! `flowstone train`.

mod checkpoints;
mod feeds;
mod marks;
mod progress;
mod setup;

use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use checkpoints::Checkpoints;
use feeds::Feeds;
use flowstone::{Code, Coordinator, Model, Plan, Result, RunOptions};
use flowstone_tensor::bail;
use progress::Progress;
use setup::Job;

use crate::inputs::Assignment;
use crate::interrupt;
use crate::model_args::{ModelArgs, parse_duration, run_options};
use crate::terminal::{note, say};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many more steps to take [default: until the input ends, or Ctrl-C]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Stop at this step number, however often training was resumed
    #[arg(long, value_name = "N")]
    last_step: Option<u64>,
    /// Where checkpoints and summaries go. Training resumes from its latest checkpoint
    #[arg(long, value_name = "DIR")]
    checkpoint_dir: PathBuf,
    /// The node that makes one step [default: the graph's train op]
    #[arg(short, long = "target", value_name = "OP")]
    targets: Vec<String>,
    /// The tensor to report [default: the graph's loss]
    #[arg(long, value_name = "TENSOR")]
    loss: Option<String>,
    /// Feed a tensor, as in `run`; or, for a string constant, replace the path that it holds
    #[arg(short, long = "input", value_name = "NAME=VALUE", num_args = 1..)]
    inputs: Vec<Assignment>,
    /// Feed this many shuffled rows of the --input arrays in each step [default: all, in order]
    #[arg(long, value_name = "N")]
    batch_size: Option<NonZeroUsize>,
    /// The time between checkpoints
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1m", help_heading = "Saving")]
    save_every: Duration,
    /// Also save whenever the step number is a multiple of this
    #[arg(long, value_name = "N", help_heading = "Saving")]
    save_steps: Option<NonZeroU64>,
    /// How many of the latest checkpoints to keep; 0 keeps all
    #[arg(long, value_name = "N", default_value_t = 5, help_heading = "Saving")]
    keep: usize,
    /// The steps between summaries for TensorBoard
    #[arg(long, value_name = "N", default_value = "100", help_heading = "Saving")]
    summary_steps: NonZeroU64,
    #[command(flatten)]
    model: ModelArgs,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let mut model = feeds::open_with_paths(&args.model, &args.inputs)?;
    let feeds = Feeds::read(&model, &args.inputs, args.batch_size)?;
    let job = Job::new(&model, &args.targets, args.loss.as_deref(), &feeds)?;
    model.initialize(&run_options())?;
    let mut checkpoints = Checkpoints::open(&mut model, &args.checkpoint_dir, args.keep)?;
    let resumed = checkpoints.resume(&model)?;
    let hint = |error| job.hint_at_paths(&model, model.explain(error));
    job.initialize(&model, &feeds).map_err(hint)?;
    let first = resumed.map_or_else(|| marks::first_step(&model), Ok)?;
    let ends = [args.steps.map(|steps| first.saturating_add(steps)), args.last_step];
    let last = ends.into_iter().flatten().min();

    let progress = Progress::start(&model, &args.checkpoint_dir, first, last)?;
    let coordinator = Arc::new(Coordinator::start(model.session(), &job.runners)?);
    let mut training = Training { args: &args, model: &model, feeds, progress, step: first };
    interrupt::defer_exit();
    let ended = training.run(&job, &coordinator, &mut checkpoints, last.unwrap_or(u64::MAX));
    let failure = coordinator.join().err();
    let Training { progress, step, .. } = training;
    progress.finish()?;
    // Running out of input leaves the variables as the last whole step did.
    let out_of_input = match ended.map_err(hint) {
        Err(error) if error.code() != Code::OutOfRange => return Err(error),
        ended => ended.err(),
    };
    if step > first || out_of_input.is_none() {
        say(format_args!("saved {}", checkpoints.save(&model, step)?.display()))?;
    }
    match (out_of_input, failure) {
        _ if interrupt::token().is_cancelled() => {}
        (Some(error), failure) if failure.is_some() || step == first => return Err(error),
        (Some(_), _) => note(format_args!("the input ended at step {step}")),
        (None, failure) => return failure.map_or(Ok(()), |error| Err(hint(error))),
    }
    Ok(())
}

struct Training<'a> {
    args: &'a Args,
    model: &'a Model,
    feeds: Feeds,
    progress: Progress<'a>,
    /// How many steps the variables have had.
    step: u64,
}

impl Training<'_> {
    fn run(
        &mut self,
        job: &Job,
        coordinator: &Arc<Coordinator>,
        checkpoints: &mut Checkpoints,
        last: u64,
    ) -> Result<()> {
        let [plain, summarizing] = job.plans(self.model, &self.feeds)?;
        let (mut options, coordinator) = (RunOptions::default(), coordinator.clone());
        options.sole_user = job.runners.is_empty();
        // Cancelling a step could leave it half applied. Closing the queues ends one that waits.
        options.interrupt = Some(Arc::new(move || {
            if interrupt::token().is_cancelled() {
                coordinator.request_stop();
            }
            false
        }));
        let (first, mut saved_at) = (self.step, Instant::now());
        while self.step < last && !interrupt::token().is_cancelled() {
            let next = self.step + 1;
            let summarizes =
                self.step == first || next == last || next % self.args.summary_steps == 0;
            self.take_step(
                job,
                if summarizes { &summarizing } else { &plain },
                &options,
                summarizes,
            )?;
            let is_due = self.args.save_steps.is_some_and(|steps| next % steps == 0);
            if is_due || saved_at.elapsed() >= self.args.save_every {
                checkpoints.save(self.model, next)?;
                saved_at = Instant::now();
            }
        }
        Ok(())
    }

    fn take_step(
        &mut self,
        job: &Job,
        plan: &Plan,
        options: &RunOptions,
        summarizes: bool,
    ) -> Result<()> {
        let values = self.model.session().run_plan(plan, self.feeds.batch(self.step)?, options)?;
        let (loss, summaries) = values.split_at(job.loss.iter().len());
        let loss = loss.first().map(flowstone::Tensor::to_f64s).transpose()?;
        let loss = loss.map(|values| values.iter().sum::<f64>() / values.len().max(1) as f64);
        if let Some(loss) = loss.filter(|loss| !loss.is_finite()) {
            let step = self.step + 1;
            bail!(Aborted, "the loss is {loss} at step {step}, so training stopped without saving");
        }
        self.step += 1;
        self.progress.advance(self.step, loss, summarizes.then_some(summaries))
    }
}
