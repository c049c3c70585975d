//! A registry behind a proxy that can cut a download short.

use std::io::{self, Read};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use berth_rig::images::{self, Layout};
use berth_rig::registry::Registry;
use berth_rig::{scratch, sh};

/// Of the layer that no node has, and that does not compress.
pub const LAYER_BYTES: usize = 1 << 20;

pub struct Cutter {
    /// busybox and one more layer, by way of the proxy.
    pub image: String,
    /// How many more bytes pass before a connection is cut.
    allowance: Arc<AtomicU64>,
    _registry: Registry,
}

impl Cutter {
    pub fn start() -> Self {
        let (folder, registry) = (scratch(), Registry::start());
        let (at, busybox) = (folder.display(), images::busybox_archive(&scratch()));
        sh(&format!(
            "cd {at}; head -c {LAYER_BYTES} /dev/urandom >noise; tar -cf noise.tar noise
            mkdir root; tar -xf {} -C root; find root/blobs -size +100k -exec zcat -f {{}} + >base.tar",
            busybox.display()
        ));
        let layout = Layout::new(&folder.join("layout"), "pulled");
        ["base.tar", "noise.tar"].iter().for_each(|layer| layout.add_layer(&folder.join(layer)));
        layout.configure(&["--config.env", "PATH=/bin"]);
        layout.save(&folder.join("image.tar"));
        registry.push(&folder.join("image.tar"), "pulled:1");

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let image = format!("{}/pulled:1", listener.local_addr().unwrap());
        let allowance = Arc::new(AtomicU64::new(u64::MAX));
        let (address, shared) = (registry.host(), allowance.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (server, allowance) = (TcpStream::connect(&address).unwrap(), shared.clone());
                std::thread::spawn(move || relay(&client, &server, &allowance));
            }
        });
        Self { image, allowance, _registry: registry }
    }

    pub fn cut_after(&self, bytes: usize) {
        self.allowance.store(bytes as u64, Ordering::SeqCst);
    }

    /// Cuts no more, and says whether it has since [`Self::cut_after`].
    pub fn relent(&self) -> bool {
        self.allowance.swap(u64::MAX, Ordering::SeqCst) > u64::MAX / 2
    }
}

fn relay(client: &TcpStream, server: &TcpStream, allowance: &AtomicU64) {
    let hang_up = || [client, server].map(|end| end.shutdown(Shutdown::Both));
    std::thread::scope(|scope| {
        scope.spawn(|| (io::copy(&mut &*client, &mut &*server), hang_up()));
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = (&*server).read(&mut buffer) {
            // It wraps round, so there is one cut.
            let is_spent = allowance.fetch_sub(length as u64, Ordering::SeqCst) < length as u64;
            if is_spent || io::Write::write_all(&mut &*client, &buffer[..length]).is_err() {
                break;
            }
        }
        _ = hang_up();
    });
}
