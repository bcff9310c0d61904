//! Connections to a host with a secret or a rule. The relay is their HTTP server, and the host's
//! client, so the host only gets requests that were judged and then written anew.

mod authority;
mod exchange;
mod progress;
mod refusal;
mod reply;
mod request;
mod scrub;
mod socket;
mod swap;
mod upstream;
mod websocket;

use std::{
    io::Read,
    net::{Shutdown, TcpStream},
    os::fd::AsFd,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::Ordering::{Relaxed, Release},
    },
    time::Instant,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use launch::{lock, readable, wait_for};
use tokio::runtime;

use self::{
    authority::Authority,
    exchange::Exchange,
    progress::Progress,
    scrub::Scrubber,
    socket::{Side, Stream},
};
use super::{
    connection::{reset_on_close, tune_client},
    delivery::STALL_TIME,
    firewall::Admission,
    flow::Stop,
    greeting::TLS_HANDSHAKE,
    proxy::Proxies,
    quota::Quota,
    secrets::Key,
};

/// Each has an event loop, and up to a megabyte of buffers.
pub(super) const MOST_CONNECTIONS: usize = 512;
/// Also the limit on a head.
const BUFFER: usize = 256 << 10;
static CONNECTIONS: Quota = Quota::new(MOST_CONNECTIONS);

/// What such connections share.
#[derive(Default)]
pub(super) struct Interceptor {
    authority: OnceLock<Authority>,
    scrubber: Mutex<Option<Arc<Scrubber>>>,
}

impl Interceptor {
    pub(super) fn new(secrets: &[Key]) -> Self {
        let interceptor = Self::default();
        interceptor.learn(secrets);
        interceptor
    }

    /// From now on, replies are scrubbed of these too.
    pub(super) fn learn(&self, secrets: &[Key]) {
        let slot = &mut *lock(&self.scrubber);
        if !secrets.is_empty() {
            *slot = Some(Scrubber::new(secrets, slot.as_deref()).into());
        }
    }

    /// Returns its certificate. Hosts are verified by the `roots`. Both are PEM text.
    pub(super) fn make_authority(&self, roots: &str) -> Result<String, String> {
        let failed = |why| format!("cannot make the sandbox's certificate authority: {why}");
        let made = Authority::new(roots).map_err(failed)?;
        Ok(self.authority.get_or_init(|| made).certificate.clone())
    }
}

pub(super) fn serve(
    admission: &Arc<Admission>,
    client: &Arc<TcpStream>,
    proxies: &Proxies,
    interceptor: &Interceptor,
) -> Result<(), Stop> {
    let target = &admission.account.target;
    let _place = CONNECTIONS.take().ok_or_else(|| {
        Stop::Refused(format!(
            "refused a connection to {target}: {MOST_CONNECTIONS} to hosts with a secret or a rule \
             are open, which is all that the relay can hold"
        ))
    })?;
    let (is_passed_on, mut start) = (&admission.account.is_passed_on, [0; 4]);
    is_passed_on.store(true, Release);
    let _ = wait_for([Some(readable(client.as_fd()))], None);
    is_passed_on.store(false, Release);
    client.peek(&mut start)?;
    if start == *b"PRI " {
        return Err(Stop::Refused(refusal::only_http_1(target)));
    }
    tune_client(client)?;
    let progress = Arc::default();
    let events = event_loop(admission, client, &progress)?;
    events.block_on(Box::pin(async {
        let mut stream = Side::Client.stream(client, admission)?;
        let authority = (interceptor.authority.get()).filter(|_| start[0] == TLS_HANDSHAKE);
        if let Some(authority) = authority {
            stream = authority.accept(stream, target).await?;
        }
        let upstream = upstream::Upstream::new(admission, proxies, authority, &progress);
        let exchange = Exchange::new(admission, client, interceptor, &upstream);
        let served = converse(stream, exchange).await;
        upstream.finish().await;
        served
    }))?;
    if !progress.await_sent() {
        linger(client);
    }
    Ok(reset_on_close(client, false)?)
}

/// Its upload was turned down. To close on what it still sends would reset it, and hide the answer.
fn linger(mut client: &TcpStream) {
    let _ = client.shutdown(Shutdown::Write);
    let (deadline, mut buffer) = (Instant::now() + STALL_TIME, vec![0; BUFFER]);
    while Instant::now() < deadline
        && wait_for([Some(readable(client.as_fd()))], Some(deadline)) == Ok([true])
        && client.read(&mut buffer).is_ok_and(|count| count > 0)
    {}
}

/// A loop that has nothing to do has passed on all that it can.
fn event_loop(
    admission: &Admission,
    client: &Arc<TcpStream>,
    progress: &Arc<Progress>,
) -> std::io::Result<runtime::Runtime> {
    let (idle, busy) = (admission.account.clone(), admission.account.clone());
    let (client, progress) = (Arc::clone(client), Arc::clone(progress));
    runtime::Builder::new_current_thread()
        .enable_io()
        .max_io_events_per_tick(8)
        .on_thread_park(move || {
            progress.pass_on_hang_up(&client);
            (idle.is_passed_on).store(!progress.is_connecting.load(Relaxed), Release);
        })
        .on_thread_unpark(move || busy.is_passed_on.store(false, Release))
        .build()
}

async fn converse(client: Stream, exchange: Exchange<'_>) -> Result<(), Stop> {
    let answer = service_fn(|request| Box::pin(exchange.answer(request)));
    let served = http1::Builder::new()
        // A client may leave once it has sent its request, which must still go out.
        .half_close(true)
        .preserve_header_case(true)
        .title_case_headers(true)
        .auto_date_header(false)
        .max_buf_size(BUFFER)
        .serve_connection(TokioIo::new(client), answer)
        .with_upgrades()
        .await;
    match (served, exchange.tunnel.take()) {
        (Ok(()), None) => Ok(()),
        (Ok(()), Some(tunnel)) => Ok(tunnel.carry().await?),
        (Err(error), _) if error.is_parse() => Err(Stop::Refused(format!(
            "refused what was sent to {}, which takes only plain and clear HTTP/1.1 because of \
             --secret or --allow-http: {error}. A URL needs escapes for \", < and >",
            exchange.target()
        ))),
        (Err(_), _) => Err(Stop::Broken),
    }
}
