//! The progress of a pull: a bar for each layer on a terminal, and plain lines otherwise.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, PoisonError};

use berth_image::{Digest, Progress};
use indicatif::{HumanBytes, MultiProgress, ProgressBar, ProgressStyle};

const DOWNLOADING: &str = "{prefix}  {bar:30} {bytes:>10} of {total_bytes}, {bytes_per_sec}";
const STILL: &str = "{prefix}  {msg}";

/// Shows a pull on standard error.
pub fn pull_bars() -> Arc<dyn Fn(Progress) + Send + Sync> {
    let display = Mutex::new(Display {
        terminal: std::io::stderr().is_terminal().then(MultiProgress::new),
        bars: HashMap::new(),
    });
    Arc::new(move |progress| display.lock().unwrap_or_else(PoisonError::into_inner).show(progress))
}

struct Display {
    terminal: Option<MultiProgress>,
    /// Hidden when there is no terminal.
    bars: HashMap<Digest, ProgressBar>,
}

impl Display {
    fn show(&mut self, progress: Progress) {
        match progress {
            Progress::Downloading { layer, done, total } => {
                if !self.bars.contains_key(&layer) {
                    self.line(&format!("{}  downloading {}", layer.short(), HumanBytes(total)));
                    self.bar(layer).set_length(total);
                }
                let bar = self.bar(layer);
                bar.set_position(done);
                if done == total {
                    bar.set_style(style(STILL));
                    bar.set_message("unpacking");
                }
            }
            Progress::Present { layer } => self.finish(layer, "already here"),
            Progress::Stored { layer } => self.finish(layer, "done"),
            Progress::Retrying { reason } => {
                let text = format!("Trying again: {reason}");
                match &self.terminal {
                    Some(terminal) => _ = terminal.println(text),
                    None => self.line(&text),
                }
            }
        }
    }

    fn finish(&mut self, layer: Digest, outcome: &'static str) {
        self.line(&format!("{}  {outcome}", layer.short()));
        let bar = self.bar(layer);
        bar.set_style(style(STILL));
        bar.finish_with_message(outcome);
    }

    fn bar(&mut self, layer: Digest) -> &ProgressBar {
        self.bars.entry(layer).or_insert_with(|| {
            let bar =
                ProgressBar::hidden().with_style(style(DOWNLOADING)).with_prefix(layer.short());
            match &self.terminal {
                Some(terminal) => terminal.add(bar),
                None => bar,
            }
        })
    }

    /// Prints `text` if there are no bars to say it. A closed pipe must not end the pull.
    fn line(&self, text: &str) {
        if self.terminal.is_none() {
            _ = writeln!(std::io::stderr(), "{text}");
        }
    }
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid")
}
