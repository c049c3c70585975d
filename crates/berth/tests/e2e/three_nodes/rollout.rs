//! A rolling update under steady load drops no request.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use berth_rig::{PATIENCE, eventually, run};

use super::{App, NODE_PORT, NODES};
use crate::host::succeeded;

/// By name and ClusterIP, until it is told to stop. It prints the version that each answer has.
const FROM_A_POD: &str = "for _ in $(seq 6000); do
    wget -qO- web 2>&1 | cut -d' ' -f1-5 | sed 's/ dev-node.*//'
    touch /tmp/going; [ ! -e /tmp/stop ] || break; sleep 0.05
done | sort -u";

pub fn check(app: &App) {
    let doors = NODES.map(|node| SocketAddr::new(app.address_of(node).parse().unwrap(), NODE_PORT));
    let done = AtomicBool::new(false);
    let inside = app.on(NODES[0], FROM_A_POD).stdout(Stdio::piped()).spawn().unwrap();
    run(&mut app.on(NODES[0], "timeout 60 sh -c 'until [ -e /tmp/going ]; do sleep 0.1; done'"));

    let outside = std::thread::scope(|scope| {
        let load = scope.spawn(|| load(&doors, &done));
        app.deploy("v2");
        eventually("the old pods to go", || match app.pods() {
            pods if pods.len() == 3 => Ok(()),
            pods => Err(format!("there are {}", pods.len())),
        });
        done.store(true, Ordering::Relaxed);
        load.join().unwrap()
    });
    run(&mut app.on(NODES[0], "touch /tmp/stop"));

    assert_eq!(outside.keys().collect::<Vec<_>>(), ["v1", "v2"], "{outside:?}");
    assert_eq!(succeeded(inside.wait_with_output().unwrap()), "v1\nv2\n");
}

/// Asks at each node's port in turn, and counts the versions that answer and the errors.
fn load(doors: &[SocketAddr], done: &AtomicBool) -> BTreeMap<String, usize> {
    let (began, mut outcomes) = (Instant::now(), BTreeMap::new());
    for door in doors.iter().cycle() {
        let outcome = ask(door).unwrap_or_else(|error| format!("{door}: {error}"));
        *outcomes.entry(outcome).or_default() += 1;
        if done.load(Ordering::Relaxed) || began.elapsed() > 3 * PATIENCE {
            break;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    outcomes
}

fn ask(door: &SocketAddr) -> io::Result<String> {
    let mut stream = TcpStream::connect_timeout(door, PATIENCE)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer)?;
    let version = answer.split_once("\r\n\r\n").and_then(|(_, body)| body.split_once(' '));
    Ok(version.ok_or_else(|| io::Error::other(format!("it said {answer:?}")))?.0.into())
}
