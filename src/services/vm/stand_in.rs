//! What the sandbox runs in place of a command. It passes the streams and signals on to the real
//! one in the guest, and tells the supervisor how that ended. It believes nothing but that.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, Read, Write},
    net::TcpStream,
    os::{fd::AsFd, unix::fs::FileTypeExt},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
        mpsc,
    },
    thread::{self, Thread},
    time::{Instant, UNIX_EPOCH},
};

use isolate::{Target, sys};
use launch::{
    Cannot, Error, Result, Status, lock, readable, spawn_thread, supervisor::file_id, wait_for,
};
use nix::poll::PollFlags;
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    signal::{SigSet, Signal},
    stat::{Mode, umask},
    termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr},
};

use super::{
    Launch, PULSE, SHARE_PORT, Setup, Told, Wiring,
    job::{LOST, STALL_TIME},
    monitor::Monitor,
    share,
};
use crate::{
    control::{Connection, Reply, Request, Stream},
    helper::{Channel, PACKET},
    live::{JobOutcome, Size},
    signals::{Foreground, Signals},
    terminal::Terminal,
    vm::wire::{COMMAND_PORT, DOOR, Furnishing, Machine, Notice, Order, SHUT_DOWN},
};

/// Pulses are counted and not timed, as a sandbox may be paused.
const MOST_MISSED: usize = 20;
/// With less input than this waiting, the agent goes on reading, and so hears of signals.
const WINDOW: usize = 512 << 10;

pub(super) fn main(order: Order, argv: &[OsString]) -> Result<u8> {
    let line = sys::guest::inherited(3).cannot("reach the supervisor")?;
    let line = Arc::new(Channel::new(line, PACKET));
    let last = run(order, argv, &line).unwrap_or_else(|error| Notice::Fault(error.to_string()));
    let _ = line.try_send(&last);
    Ok(match last {
        Notice::Started | Notice::Ended { .. } => 0,
        _ => 125,
    })
}

fn run(order: Order, argv: &[OsString], line: &Arc<Channel>) -> Result<Notice> {
    (Signal::SIGPIPE | SHUT_DOWN)
        .thread_block()
        .cannot("block a signal")?;
    let signals = Signals::catch()?;
    let Order {
        machine,
        furnishing,
        cwd,
        ids,
    } = order;
    let launch = Launch {
        argv: argv.into(),
        variables: env::vars_os().collect(),
        cwd,
        ids,
        wiring: wire().cannot("connect the standard streams")?,
        is_own: machine.is_some(),
    };
    let (machine, furnishing) = match (machine, furnishing) {
        (None, _) => return attend(&launch, signals, line),
        (Some(machine), Some(furnishing)) => (machine, furnishing),
        (Some(machine), None) => {
            let mut monitor = Monitor::boot(machine)?;
            let _ = line.try_send(&Notice::Started);
            return monitor.save().map(|()| Notice::Started);
        }
    };
    let (mut monitor, mut agent) = set_up(machine, furnishing)?;
    let (tell, told) = mpsc::channel();
    if argv.is_empty() {
        let _ = line.try_send(&Notice::Started);
    } else {
        let (tell, line) = (tell.clone(), Arc::clone(line));
        spawn_thread(move || tell.send(attend(&launch, signals, &line)))
            .cannot("start a thread")?;
    }
    let last = tell.clone();
    spawn_thread(move || {
        SigSet::from(SHUT_DOWN)
            .wait()
            .map(|_| last.send(shut_down()))
    })
    .cannot("start a thread")?;
    let watch = move || loop {
        if let Err(error) = hear(&mut agent) {
            return tell.send(Err(error));
        }
        // A flood of pulses is not to keep a core busy.
        thread::sleep(PULSE / 2);
    };
    spawn_thread(watch).cannot("start a thread")?;
    let end = told.recv().unwrap_or_else(|_| Err(gone()));
    let end = end.map_err(|error| monitor.explain(&error.to_string()))?;
    monitor.await_sent(STALL_TIME).map(|()| end)
}

/// A stop waits for what the commands have sent, as it does without a guest.
fn shut_down() -> Result<Notice> {
    let mut agent = Connection::to_client(connect(COMMAND_PORT)?);
    agent.queue(&Launch::default(), &[]);
    agent.drain(None)?;
    match hear(&mut agent) {
        Ok(Notice::Started) => Ok(Notice::Ended {
            wait_status: libc::SIGKILL,
            is_out_of_memory: false,
        }),
        _ => Err(Error::setup(LOST)),
    }
}

fn gone() -> Error {
    Error::setup("the guest stopped")
}

fn connect(port: u16) -> Result<TcpStream> {
    let socket = TcpStream::connect((DOOR, port)).map_err(|_| gone())?;
    socket.set_nodelay(true).cannot("reach the guest")?;
    Ok(socket)
}

fn set_up(machine: Machine, mut furnishing: Furnishing) -> Result<(Monitor, Connection)> {
    // Each file that the guest holds takes a descriptor, and the guest applies its own umask.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).cannot("read a limit")?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).cannot("raise a limit")?;
    umask(Mode::empty());
    let monitor = Monitor::restore(machine)?;
    // The guest mounts them before it is in its root, where links would lead astray.
    furnishing.shared = furnishing
        .shared
        .iter()
        .flat_map(|it| it.canonicalize())
        .collect();
    for _ in 0..=usize::from(furnishing.is_writable) {
        let (guest, granted) = (connect(SHARE_PORT)?, furnishing.shared.clone());
        spawn_thread(move || share::serve(&guest, granted, most_files)).cannot("start a thread")?;
    }
    let mut agent = Connection::to_client(connect(COMMAND_PORT)?);
    let mut explained = |error: Error| monitor.explain(&error.to_string());
    hear(&mut agent).map_err(&mut explained)?;
    let setup = Setup {
        furnishing,
        seed: sys::random().cannot("make a seed for the guest")?,
        now: UNIX_EPOCH.elapsed().unwrap_or_default(),
    };
    agent.queue(&setup, &[]);
    agent.drain(None)?;
    match hear(&mut agent).map_err(explained)? {
        Notice::Fault(why) => Err(Error::setup(format!("in the guest: {why:.300}"))),
        _ => Ok((monitor, agent)),
    }
}

fn garbled(_: impl Sized) -> Error {
    Error::setup("the guest sent what makes no sense")
}

fn hear(agent: &mut Connection) -> Result<Notice> {
    let mut missed = 0;
    while missed < MOST_MISSED {
        if let Some(Told { notice }) = agent.take_opening().map_err(garbled)? {
            return Ok(notice);
        }
        match wait_for(
            [Some(readable(agent.as_fd()))],
            Some(Instant::now() + PULSE),
        )? {
            [true] if !agent.fill().map_err(garbled)? => return Err(gone()),
            [is_heard] => missed += usize::from(!is_heard),
        }
    }
    Err(Error::setup("the guest stopped answering"))
}

fn stream(fd: impl AsFd) -> io::Result<File> {
    fd.as_fd().try_clone_to_owned().map(Into::into)
}

fn size() -> io::Result<Size> {
    let size = sys::terminal::size(io::stdin().as_fd())?;
    Ok(Size {
        rows: size[0],
        columns: size[1],
    })
}

fn wire() -> io::Result<Wiring> {
    let streams = [
        stream(io::stdin())?,
        stream(io::stdout())?,
        stream(io::stderr())?,
    ];
    let [input, output, errors] = streams.each_ref().map(File::metadata);
    Ok(if streams.iter().all(File::is_terminal) {
        // The guest's terminal sees to lines and keys. Input that came before this would be echoed
        // twice, and its end would read as a NUL.
        let mut settings = tcgetattr(io::stdin())?;
        cfmakeraw(&mut settings);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &settings)?;
        Wiring::Terminal(size()?)
    } else if input?.file_type().is_socket() {
        Wiring::Socket
    } else if file_id(output?) == file_id(errors?) {
        Wiring::Merged
    } else {
        Wiring::Pipes
    })
}

/// The sending side of a command's connection, which threads share.
#[derive(Clone)]
struct Remote {
    agent: Arc<Mutex<Connection>>,
    is_on_terminal: bool,
    /// How much input the command has yet to take.
    untaken: Arc<AtomicUsize>,
}

impl Remote {
    /// If the guest has gone, the reader finds out.
    fn send(&self, request: &Request, bytes: &[u8]) {
        let agent = &mut *lock(&self.agent);
        agent.queue(&request.versioned(), bytes);
        let _ = agent.drain(None);
    }

    fn feed(&self, mut input: File) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(count @ 1..) =
            patiently(&mut input, PollFlags::POLLIN, |it| it.read(&mut buffer))
        {
            self.untaken.fetch_add(count, Relaxed);
            self.send(&Request::Input, &buffer[..count]);
            while self.untaken.load(Relaxed) > WINDOW {
                thread::park();
            }
        }
        self.send(&Request::CloseInput, &[]);
    }
}

/// The caller's streams may be such as never block.
fn patiently(
    file: &mut File,
    wanted: PollFlags,
    mut call: impl FnMut(&mut File) -> io::Result<usize>,
) -> io::Result<usize> {
    loop {
        match call(file) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                wait_for([Some((file.as_fd(), wanted))], None).map_err(io::Error::other)?;
            }
            result => return result,
        }
    }
}

impl Foreground for Remote {
    fn signal(&mut self, signal: i32, target: Target) {
        let size = size()
            .ok()
            .filter(|_| self.is_on_terminal && signal == libc::SIGWINCH);
        self.send(
            &size.map_or(Request::Signal { signal, target }, Request::Resize),
            &[],
        );
    }

    fn terminal(&self) -> Option<&Terminal> {
        None
    }
}

fn attend(launch: &Launch, signals: Signals, line: &Channel) -> Result<Notice> {
    let socket = connect(COMMAND_PORT)?;
    let mut sender = Connection::to_client(socket.try_clone().cannot("reach the guest")?);
    sender.queue(launch, &[]);
    sender.drain(None)?;
    let mut agent = Connection::to_client(socket);
    match hear(&mut agent)? {
        Notice::Started => _ = line.try_send(&Notice::Started),
        Notice::Ended { .. } => return Err(garbled(())),
        Notice::Fault(why) => return Err(Error::setup(format!("in the guest: {why:.300}"))),
        failure => return Ok(failure),
    }
    let remote = Remote {
        agent: Arc::new(sender.into()),
        is_on_terminal: matches!(launch.wiring, Wiring::Terminal(_)),
        untaken: Arc::default(),
    };
    let start = || {
        let (feeder, mut signaller, input) = (remote.clone(), remote.clone(), stream(io::stdin())?);
        spawn_thread(move || {
            while wait_for([Some(readable(signals.as_fd()))], None).is_ok()
                && signals.pass_on(&mut signaller).is_ok()
            {}
        })?;
        let feeder = spawn_thread(move || feeder.feed(input))?;
        io::Result::Ok((feeder, [stream(io::stdout())?, stream(io::stderr())?]))
    };
    let (feeder, outputs) = start().cannot("connect the standard streams")?;
    let outcome = pass_on(&mut agent, remote, feeder.thread(), outputs)?;
    match (outcome.error, outcome.exit_code, outcome.signal) {
        (Some(why), ..) => Err(Error::setup(format!("in the guest: {why:.300}"))),
        (_, code @ Some(0..=255), signal @ None) | (_, code @ None, signal @ Some(1..=64)) => {
            Ok(Notice::Ended {
                wait_status: code.unwrap_or(0) << 8 | signal.unwrap_or(0),
                is_out_of_memory: outcome.status == Status::Memory,
            })
        }
        _ => Err(garbled(())),
    }
}

fn pass_on(
    agent: &mut Connection,
    remote: Remote,
    feeder: &Thread,
    mut outputs: [File; 2],
) -> Result<JobOutcome> {
    loop {
        match agent.take_reply().map_err(garbled)? {
            Some(Reply::Output { stream }) => {
                let output = &mut outputs[usize::from(stream == Stream::Stderr)];
                let mut rest = &agent.take_bytes()[..];
                while !rest.is_empty() {
                    match patiently(output, PollFlags::POLLOUT, |it| it.write(rest)) {
                        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                            remote.send(&Request::CloseOutput { stream }, &[]);
                            break;
                        }
                        written => rest = &rest[written.cannot("write the command's output")?..],
                    }
                }
            }
            Some(Reply::Taken { size }) => {
                let less = |left: usize| Some(left.saturating_sub(size));
                let _ = remote.untaken.try_update(Relaxed, Relaxed, less);
                feeder.unpark();
            }
            Some(Reply::Ended(outcome)) => return Ok(outcome),
            Some(Reply::Started) => {}
            Some(_) => return Err(garbled(())),
            None if agent.fill().map_err(garbled)? => {}
            None => return Err(gone()),
        }
    }
}
