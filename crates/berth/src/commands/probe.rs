//! The program in the built-in image: it can serve, dial and resolve.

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
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    // The first process of a container gets only the signals that it asks for.
    let mut stop = signal(SignalKind::terminate())?;
    let work = async {
        match args.command.unwrap_or(Command::Serve { port: 8080, requests: None }) {
            Command::Serve { port, requests } => serve(port, requests).await,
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

async fn answer(mut stream: TcpStream) -> std::io::Result<()> {
    let (own, peer) = (stream.local_addr()?.ip(), stream.peer_addr()?.ip());
    let mut head = BufReader::new((&mut stream).take(64 << 10)).lines();
    while !head.next_line().await?.ok_or(std::io::ErrorKind::UnexpectedEof)?.is_empty() {}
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

async fn dial(target: &str, wait: Duration) -> anyhow::Result<()> {
    let target = target.trim_start_matches("http://");
    let (authority, path) = target.split_once('/').unwrap_or((target, ""));
    let address =
        if authority.contains(':') { authority.into() } else { format!("{authority}:80") };
    let fetch = async || -> anyhow::Result<String> {
        let mut stream = TcpStream::connect(&address).await?;
        stream
            .write_all(format!("GET /{path} HTTP/1.0\r\nHost: {authority}\r\n\r\n").as_bytes())
            .await?;
        let mut answer = Vec::new();
        stream.take(16 << 20).read_to_end(&mut answer).await?;
        let answer = String::from_utf8_lossy(&answer);
        let (head, body) = answer.split_once("\r\n\r\n").context("the answer is not HTTP")?;
        let status = head.lines().next().unwrap_or_default();
        anyhow::ensure!(
            status.split(' ').nth(1).is_some_and(|code| code.starts_with('2')),
            "the answer is {status}"
        );
        Ok(body.into())
    };
    let began = Instant::now();
    loop {
        match tokio::time::timeout(TIMEOUT, fetch())
            .await
            .unwrap_or_else(|_| Err(anyhow::anyhow!("there is no answer")))
        {
            Ok(body) => {
                print!("{body}");
                return Ok(());
            }
            Err(error) if began.elapsed() >= wait => {
                return Err(error.context(format!("cannot fetch {target}")));
            }
            Err(_) => tokio::time::sleep((began.elapsed() / 4).max(Duration::from_millis(2))).await,
        }
    }
}
