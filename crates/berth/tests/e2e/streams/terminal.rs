//! A command on a terminal of its own, and a user who types at it.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use berth_rig::eventually;
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

pub struct Terminal {
    command: Child,
    master: File,
    screen: Vec<u8>,
}

impl Terminal {
    /// With 24 rows of 80 columns.
    pub fn run(mut command: Command) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        set_size(&master, 24, 80);
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let side = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let command = command.stdin(side()).stdout(side()).stderr(side()).spawn().unwrap();
        Self { command, master, screen: Vec::new() }
    }

    /// Checks the size that a shell sees at first and after a change, and has it exit with 7.
    #[track_caller]
    pub fn use_shell(mut self) {
        self.type_until("stty size\n", "24 80");
        set_size(&self.master, 31, 101);
        kill_process(Pid::from_child(&self.command), Signal::WINCH).unwrap();
        self.type_until("stty size\n", "31 101");
        self.master.write_all(b"exit 7\n").unwrap();
        let status = eventually("the session to end", || {
            let screen = self.read();
            self.command.try_wait().unwrap().ok_or(screen)
        });
        assert_eq!(status.code(), Some(7), "{}", self.read());
    }

    /// Types `keys` again and again, since a size travels apart from them.
    #[track_caller]
    pub fn type_until(&mut self, keys: &str, expected: &str) {
        eventually(expected, || {
            _ = self.master.write_all(keys.as_bytes());
            let screen = self.read();
            screen.contains(expected).then_some(()).ok_or(screen)
        });
    }

    fn read(&mut self) -> String {
        _ = self.master.read_to_end(&mut self.screen);
        String::from_utf8_lossy(&self.screen).into()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.command.kill();
        _ = self.command.wait();
    }
}

fn set_size(master: &File, ws_row: u16, ws_col: u16) {
    tcsetwinsize(master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
