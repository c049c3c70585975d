//! The program in the built-in image: it can serve, dial and resolve.

mod echo;
pub mod trial;

use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

/// For one exchange, in either direction.
const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Without one, it serves
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Answer HTTP requests with a greeting
    Serve {
        #[arg(long, default_value_t = 8080)]
        port: u16,
        /// Exit after this many answers
        #[arg(long)]
        requests: Option<u64>,
        /// Also send back each UDP datagram that comes to the port
        #[arg(long)]
        udp: bool,
    },
    /// Fetch HOST:PORT[/PATH] over HTTP and print the answer
    Dial {
        target: String,
        /// Keep trying for this many seconds
        #[arg(long, default_value_t = 10)]
        wait: u64,
    },
    /// Print a name's addresses
    Resolve { name: String },
    /// Make the trials of `berth check`, and print how they went
    #[command(hide = true)]
    Try(trial::Args),
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // The first process of a container gets only the signals that it asks for.
    let mut stop = signal(SignalKind::terminate())?;
    let work = async {
        match args.command.unwrap_or(Command::Serve { port: 8080, requests: None, udp: false }) {
            Command::Serve { port, requests, udp } => {
                // First, so that whoever gets an answer over TCP knows that UDP is served too.
                if udp {
                    tokio::spawn(echo::serve(port)?);
                }
                serve(port, requests).await
            }
            Command::Try(args) => trial::run(args).await,
            Command::Dial { target, wait } => dial(&target, Duration::from_secs(wait)).await,
            Command::Resolve { name } => {
                let addresses = tokio::net::lookup_host((&*name, 0))
                    .await
                    .with_context(|| format!("cannot resolve {name}"))?;
                addresses.for_each(|address| println!("{}", address.ip()));
                Ok(())
            }
        }
    };
    tokio::select! {
        done = work => done,
        _ = stop.recv() => Ok(()),
    }
}

async fn serve(port: u16, requests: Option<u64>) -> anyhow::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))
        .await
        .with_context(|| format!("cannot listen on port {port}"))?;
    println!("listening on port {port}");
    let (mut answers, mut answered) = (tokio::task::JoinSet::new(), 0);
    while requests.is_none_or(|most| answered < most) {
        tokio::select! {
            accepted = listener.accept() => drop(answers.spawn(tokio::time::timeout(TIMEOUT, answer(accepted?.0)))),
            Some(done) = answers.join_next() => answered += u64::from(matches!(done, Ok(Ok(Ok(()))))),
        }
    }
    Ok(())
}

async fn answer(mut stream: TcpStream) -> io::Result<()> {
    let (own, peer) = (stream.local_addr()?.ip(), stream.peer_addr()?.ip());
    let mut head = BufReader::new((&mut stream).take(64 << 10)).lines();
    while !head.next_line().await?.ok_or(ErrorKind::UnexpectedEof)?.is_empty() {}
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let body = format!("Hello from {name} at {own}, to {peer}\n");
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nContent-Length: {}\r\nConnection: close",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await?;
    println!("answered {peer}");
    Ok(())
}

/// The body of the answer to a GET of `target`, which is `HOST:PORT[/PATH]`.
async fn fetch(target: &str) -> io::Result<String> {
    let (authority, path) = target.split_once('/').unwrap_or((target, ""));
    let address =
        if authority.contains(':') { authority.into() } else { format!("{authority}:80") };
    let mut stream = TcpStream::connect(&address).await?;
    stream
        .write_all(format!("GET /{path} HTTP/1.0\r\nHost: {authority}\r\n\r\n").as_bytes())
        .await?;
    let mut answer = Vec::new();
    stream.take(16 << 20).read_to_end(&mut answer).await?;
    let answer = String::from_utf8_lossy(&answer);
    let wrong =
        |what: &str| io::Error::new(ErrorKind::InvalidData, format!("the answer is {what}"));
    let (head, body) = answer.split_once("\r\n\r\n").ok_or_else(|| wrong("not HTTP"))?;
    let status = head.lines().next().unwrap_or_default();
    match status.split(' ').nth(1).is_some_and(|code| code.starts_with('2')) {
        true => Ok(body.into()),
        false => Err(wrong(status)),
    }
}

async fn dial(target: &str, wait: Duration) -> anyhow::Result<()> {
    let target = target.trim_start_matches("http://");
    let body = insist(wait, || in_time(fetch(target))).await;
    print!("{}", body.with_context(|| format!("cannot fetch {target}"))?);
    Ok(())
}

async fn in_time<T>(exchange: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let silence = |_| Err(io::Error::new(ErrorKind::TimedOut, "there is no answer"));
    tokio::time::timeout(TIMEOUT, exchange).await.unwrap_or_else(silence)
}

/// Repeats `attempt` until it succeeds, or `wait` has passed.
async fn insist<T, F>(wait: Duration, attempt: impl Fn() -> F) -> io::Result<T>
where
    F: Future<Output = io::Result<T>>,
{
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(_) if began.elapsed() < wait => {
                tokio::time::sleep((began.elapsed() / 4).max(Duration::from_millis(2))).await;
            }
            outcome => return outcome,
        }
    }
}
