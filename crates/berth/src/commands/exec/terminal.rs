//! The user's own terminal, while a command in a container has the use of it.

use std::io::{self, stdin};

use futures::{Stream, StreamExt, stream};
use rustix::termios::{self, OptionalActions, Termios, Winsize};
use tokio::signal::unix::{SignalKind, signal};

/// Its size now, and then after each change.
pub fn sizes() -> io::Result<impl Stream<Item = Winsize> + Unpin> {
    let mut changes = signal(SignalKind::window_change())?;
    let moments = stream::iter([()]).chain(stream::poll_fn(move |cx| changes.poll_recv(cx)));
    Ok(moments.filter_map(|()| std::future::ready(termios::tcgetwinsize(stdin()).ok())))
}

/// It passes every key through until this is dropped.
pub struct Raw(Termios);

impl Raw {
    pub fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        _ = termios::tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
