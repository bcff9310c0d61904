//! Makes an image that models take of any bytes, or says why it can't. The bytes come from the
//! sandbox, so a helper process decodes them, with bounded memory and time and no access to
//! anything. A model only ever gets what that process has encoded.

use std::{io::Cursor, path::Path, process::Stdio, sync::Mutex, time::Duration};

use base64::{Engine, engine::general_purpose::STANDARD};
use image::{
    DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, ImageResult, Rgb, RgbImage,
    Rgba, codecs::jpeg::JpegEncoder,
};
use launch::{Cannot, Error, Result, lock};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};
use serde::{Deserialize, Serialize};

use crate::helper::{self, HelperRole};

/// Anthropic's API refuses a longer side once a conversation has more than 20 images.
const MAX_SIDE: u32 = 2000;
/// For one image as the sandbox has it.
pub(super) const MAX_INPUT: usize = 32 << 20;
const MAX_PIXELS: u64 = 64_000_000;
const MEMORY: u64 = 1 << 30;
const PATIENCE: Duration = Duration::from_secs(30);
const JPEG_QUALITY: u8 = 80;

pub(crate) const SUBCOMMAND: &str = helper::subcommand!("scale");
const SCALER: HelperRole = HelperRole {
    name: "image scaler",
    arguments: &[SUBCOMMAND],
    longest_message: 2 * MAX_INPUT,
    lingers: false,
};

#[derive(Serialize, Deserialize)]
struct Order {
    base64: String,
    room: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Fitted {
    pub(super) base64: String,
    pub(super) is_jpeg: bool,
    /// Width and height, before and after.
    pub(super) sizes: [(u32, u32); 2],
}

/// Whether the bytes start as an image of a format that can be read.
pub(super) fn is_image(start: &[u8]) -> bool {
    image::guess_format(start).is_ok_and(|format| format.reading_enabled())
}

/// A PNG or a JPEG that takes at most `room` bytes in base64.
pub(super) fn fit(bytes: &[u8], room: usize) -> Result<Fitted> {
    // The bound on memory is for all calls together.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = lock(&TURN);
    let base64 = STANDARD.encode(bytes);
    let mut scaler = SCALER.start(Path::new(helper::OWN_PROGRAM), Stdio::null())?;
    let answer = scaler.call::<Result<Fitted, String>>(&Order { base64, room }, &[], PATIENCE);
    let answer = answer.map_err(|error| {
        let fate = helper::fate(&error, PATIENCE, "crashed, or ran out of memory");
        Error::setup(format!("its decoder {fate}"))
    })?;
    answer.map_err(Error::invalid)
}

/// The helper's side.
pub(crate) fn main() -> Result<u8> {
    let (channel, order) = SCALER.take_up::<Order>()?;
    let answer = confine().and_then(|()| {
        let bytes = STANDARD.decode(order.base64);
        convert(
            &bytes.map_err(|it| Error::setup(it.to_string()))?,
            order.room,
        )
    });
    let sent = channel.send(&answer.map_err(|it| it.to_string()), &[], None);
    sent.cannot("answer").map(|()| 0)
}

/// Leaves this process able to compute and to answer.
fn confine() -> Result<()> {
    let limit = || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        let memory = getrlimit(Resource::RLIMIT_DATA)?.0.min(MEMORY);
        setrlimit(Resource::RLIMIT_DATA, memory, memory)?;
        setrlimit(Resource::RLIMIT_CORE, 0, 0)
    };
    limit().cannot("limit its decoder")?;
    let allowed = [
        libc::SYS_brk,
        libc::SYS_mmap,
        libc::SYS_mremap,
        libc::SYS_munmap,
        libc::SYS_futex,
        libc::SYS_getrandom,
        libc::SYS_sendmsg,
        libc::SYS_ppoll,
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll,
        libc::SYS_exit_group,
    ];
    let filter = || -> Result<(), seccompiler::Error> {
        let filter = SeccompFilter::new(
            allowed.map(|call| (call, Vec::new())).into(),
            SeccompAction::Errno(libc::EPERM as u32),
            SeccompAction::Allow,
            std::env::consts::ARCH.try_into()?,
        )?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    };
    filter().map_err(|why| Error::setup(format!("cannot confine its decoder: {why}")))
}

fn convert(bytes: &[u8], room: usize) -> Result<Fitted> {
    let failed = |error: ImageError| Error::invalid(format!("it is not a valid image ({error})"));
    let format = image::guess_format(bytes).map_err(failed)?;
    let reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut decoder = reader.into_decoder().map_err(failed)?;
    let (width, height) = decoder.dimensions();
    if !(1..=MAX_PIXELS).contains(&(u64::from(width) * u64::from(height))) {
        return Err(Error::invalid(format!(
            "it has {width}x{height} pixels, and the limit is {} million",
            MAX_PIXELS / 1_000_000
        )));
    }
    let orientation = decoder.orientation().map_err(failed)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(failed)?;
    image.apply_orientation(orientation);
    let before = (image.width(), image.height());
    let mut side = before.0.max(before.1).min(MAX_SIDE);
    let mut is_jpeg = format == ImageFormat::Jpeg;
    while side > 0 {
        if side < image.width().max(image.height()) {
            image = image.thumbnail(side, side);
        }
        let base64 = STANDARD.encode(encode(&image, is_jpeg).map_err(failed)?);
        if base64.len() <= room {
            return Ok(Fitted {
                base64,
                is_jpeg,
                sizes: [before, (image.width(), image.height())],
            });
        }
        // A chart loses less to JPEG than to fewer pixels.
        if std::mem::replace(&mut is_jpeg, true) {
            let share = room as f64 / base64.len() as f64;
            side = (f64::from(side) * share.sqrt() * 0.95) as u32;
        }
    }
    Err(Error::invalid("the result has no room left for it"))
}

fn encode(image: &DynamicImage, is_jpeg: bool) -> ImageResult<Vec<u8>> {
    let (pixels, mut bytes) = (image.to_rgba8(), Vec::new());
    if !is_jpeg {
        pixels.write_to(&mut Cursor::new(&mut bytes), ImageFormat::Png)?;
        return Ok(bytes);
    }
    // JPEG has no transparency, and charts are drawn for a white page.
    let on_white = |&Rgba([red, green, blue, alpha]): &Rgba<u8>| {
        let ink = |value: u8| u16::from(255 - value) * u16::from(alpha) / 255;
        Rgb([red, green, blue].map(|value| 255 - ink(value) as u8))
    };
    let (width, height) = pixels.dimensions();
    let flat = RgbImage::from_fn(width, height, |x, y| on_white(pixels.get_pixel(x, y)));
    flat.write_with_encoder(JpegEncoder::new_with_quality(&mut bytes, JPEG_QUALITY))?;
    Ok(bytes)
}
