//! The calls about a tap that netlink cannot make.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::net::UdpSocket;
use std::os::fd::AsRawFd;

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Makes a lasting tap in the calling thread's namespace.
pub fn create(name: &str, owner: u32) -> io::Result<()> {
    /// The kernel's `ifreq`, with the flags of its union.
    #[repr(C, align(8))]
    struct Request {
        name: [u8; libc::IFNAMSIZ],
        flags: libc::c_short,
        rest: [u8; 22],
    }
    let flags = (libc::IFF_TAP | libc::IFF_NO_PI).try_into().map_err(io::Error::other)?;
    let mut request = Request { name: [0; libc::IFNAMSIZ], flags, rest: [0; 22] };
    request.name[..name.len()].copy_from_slice(name.as_bytes());

    let tun = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` is as large as that.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })?;
    for (setting, value) in [(libc::TUNSETOWNER, owner), (libc::TUNSETPERSIST, 1)] {
        // SAFETY: both take a number, and no pointer.
        check(unsafe { libc::ioctl(tun.as_raw_fd(), setting, libc::c_ulong::from(value)) })?;
    }
    Ok(())
}

/// Ties `socket` to the link `name`, and has it send no checksums: a tap leaves them for the guest
/// to complete, and older DHCP clients take that for damage.
pub fn confine(socket: &UdpSocket, name: &str) -> io::Result<()> {
    let on = 1_i32.to_ne_bytes();
    for (option, value) in [(libc::SO_BINDTODEVICE, name.as_bytes()), (libc::SO_NO_CHECK, &on)] {
        let (start, length) = (value.as_ptr().cast(), value.len().try_into().unwrap_or(0));
        // SAFETY: the kernel reads at most `length` bytes from `start`, which `value` holds.
        check(unsafe {
            libc::setsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, option, start, length)
        })?;
    }
    Ok(())
}
