//! Showing how far a slow command has come, and asking leave for one.

use std::cell::RefCell;
use std::io::{IsTerminal, Write};
use std::time::Duration;

use berth_cluster::Progress;
use indicatif::{ProgressBar, ProgressStyle};

/// Runs `work` with a way to show its progress.
pub fn showing<T, E>(work: impl AsyncFnOnce(&dyn Fn(Progress)) -> Result<T, E>) -> Result<T, E> {
    let phases = Phases::default();
    let outcome = crate::block_on(work(&|step| phases.show(step)));
    phases.end(outcome.is_ok());
    outcome
}

/// Has the user type `word`, to accept `loss`.
pub fn confirm(loss: &str, word: &str) -> anyhow::Result<()> {
    if !std::io::stdin().is_terminal() {
        return Err(crate::Usage(format!("{loss}: add --yes to confirm")).into());
    }
    eprint!("Warning: {loss}. Type {word} to confirm: ");
    std::io::stderr().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    anyhow::ensure!(answer.trim() == word, "nothing was changed");
    Ok(())
}

/// A line for each phase on standard error: a spinner on a terminal, plain text otherwise.
#[derive(Default)]
struct Phases(RefCell<Option<ProgressBar>>);

impl Phases {
    fn show(&self, step: Progress) {
        match step {
            Progress::Phase(name) if std::io::stderr().is_terminal() => {
                self.end(true);
                let spinner = ProgressBar::new_spinner().with_message(name);
                spinner.set_style(style("{spinner} {msg}"));
                spinner.enable_steady_tick(Duration::from_millis(100));
                self.0.replace(Some(spinner));
            }
            Progress::Phase(name) => note(&name),
            Progress::Warning(text) => {
                let say = || note(&format!("warning: {text}"));
                self.0.borrow().as_ref().map_or_else(say, |spinner| spinner.suspend(say));
            }
            Progress::Bytes { done, total } => {
                let Some(bar) = &*self.0.borrow() else { return };
                if bar.length().is_none() {
                    bar.set_length(total);
                    bar.set_style(style("{spinner} {msg}  {bytes}/{total_bytes}, {bytes_per_sec}"));
                }
                bar.set_position(done);
            }
        }
    }

    fn end(&self, succeeded: bool) {
        if let Some(spinner) = self.0.take() {
            spinner.finish_and_clear();
            note(&format!("{} {}", if succeeded { '✓' } else { '✗' }, spinner.message()));
        }
    }
}

/// Unlike `eprintln!` this survives a closed terminal, which must not stop a clean-up.
fn note(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}
