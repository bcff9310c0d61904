//! git's binary patch: the ids of both contents, then the new one deflated and in base 85.
//! Contents are streamed, so memory does not grow with them.

use std::io::{self, Read, Write};

use flate2::{Compression, write::ZlibEncoder};

use super::page::{Colour, Page};

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
/// A line starts with the number of its bytes, as a letter.
const LENGTHS: &[u8; 52] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The id of a side that has no file.
pub(super) const NO_ID: &str = "0000000000000000000000000000000000000000";

pub(super) fn blob_id(size: u64, contents: impl Read) -> io::Result<String> {
    let mut hash = sha1_smol::Sha1::from(format!("blob {size}\0"));
    each_chunk(size, contents, |chunk| {
        hash.update(chunk);
        Ok(())
    })?;
    Ok(hash.digest().to_string())
}

pub(super) fn write_literal(size: u64, contents: impl Read, page: &mut Page) -> io::Result<()> {
    page.line(Colour::Plain, format!("literal {size}"))?;
    let mut deflater = ZlibEncoder::new(Vec::new(), Compression::fast());
    each_chunk(size, contents, |chunk| {
        deflater.write_all(chunk)?;
        let ready = deflater.get_mut();
        let whole_lines = ready.len() - ready.len() % LENGTHS.len();
        write_lines(ready.drain(..whole_lines).as_slice(), page)
    })?;
    write_lines(&deflater.finish()?, page)?;
    page.line(Colour::Plain, "")
}

fn write_lines(deflated: &[u8], page: &mut Page) -> io::Result<()> {
    for bytes in deflated.chunks(LENGTHS.len()) {
        let mut line = vec![LENGTHS[bytes.len() - 1]];
        for group in bytes.chunks(4) {
            let mut word = [0; 4];
            word[..group.len()].copy_from_slice(group);
            let word = u32::from_be_bytes(word);
            line.extend(
                [4, 3, 2, 1, 0].map(|place| DIGITS[(word / 85u32.pow(place) % 85) as usize]),
            );
        }
        page.line(Colour::Plain, line)?;
    }
    Ok(())
}

/// Reads exactly `size` bytes: a file that has shrunk is an error.
fn each_chunk(
    mut size: u64,
    mut contents: impl Read,
    mut visit: impl FnMut(&[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; size.min(1 << 16) as usize];
    while size > 0 {
        let chunk = &mut buffer[..size.min(1 << 16) as usize];
        contents.read_exact(chunk)?;
        visit(chunk)?;
        size -= chunk.len() as u64;
    }
    Ok(())
}
