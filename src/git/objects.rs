//! Reads one small object, loose or from a pack. The caller checks it against its id.

use std::{
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    os::unix::fs::FileExt,
    path::Path,
};

use flate2::read::ZlibDecoder;

use crate::plain_file;

const MAX_PACK_FILES: usize = 4096;
/// git's own default is 50, and 250 was once usual.
const MAX_DELTAS: usize = 256;
/// Enough for the longest header of an entry in a pack.
const HEADER: usize = 48;

pub(crate) fn hex(id: &[u8]) -> String {
    id.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn read(objects: &Path, id: &[u8], limit: usize) -> Option<Vec<u8>> {
    let name = hex(id);
    let (start, rest) = name.split_at_checked(2)?;
    if let Ok((file, _)) = plain_file::open(&objects.join(start).join(rest)) {
        let object = inflate(&file, 0, limit + HEADER)?;
        let contents = object.splitn(2, |&byte| byte == 0).nth(1)?;
        return (contents.len() <= limit).then(|| contents.into());
    }
    let files = fs::read_dir(objects.join("pack")).ok()?;
    let paths = files.flatten().take(MAX_PACK_FILES).map(|it| it.path());
    let mut tables = paths.filter(|path| path.extension().is_some_and(|it| it == "idx"));
    let (path, table, offset) = tables.find_map(|path| {
        let table = plain_file::open(&path).ok()?.0;
        offset_of(&table, id).map(|offset| (path, table, offset))
    })?;
    let pack = plain_file::open(&path.with_extension("pack")).ok()?.0;
    unpack((&pack, &table), offset, id.len(), limit)
}

fn inflate(mut file: &File, offset: u64, limit: usize) -> Option<Vec<u8>> {
    file.seek(SeekFrom::Start(offset)).ok()?;
    let (packed, mut bytes) = (file.take(2 * limit as u64 + 1024), Vec::new());
    let mut decoder = ZlibDecoder::new(packed).take(limit as u64 + 1);
    (decoder.read_to_end(&mut bytes).ok()? <= limit).then_some(bytes)
}

/// Looks `id` up in a pack's table, of version 2.
fn offset_of(table: &File, id: &[u8]) -> Option<u64> {
    const IDS_AT: u64 = 8 + 256 * 4;
    let bytes_at = |at, length| {
        let mut bytes = vec![0; length];
        table.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
    };
    let number_at = |at, length| {
        let bytes = bytes_at(at, length)?.into_iter();
        Some(bytes.fold(0, |number, byte| number << 8 | u64::from(byte)))
    };
    let (count, width) = (number_at(IDS_AT - 4, 4)?, id.len() as u64);
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        match bytes_at(IDS_AT + middle * width, id.len())?[..].cmp(id) {
            std::cmp::Ordering::Less => low = middle + 1,
            std::cmp::Ordering::Greater => high = middle,
            std::cmp::Ordering::Equal => {
                // Checksums follow the ids, then short offsets, then those that need 8 bytes.
                let offsets = IDS_AT + count * (width + 4);
                let short = number_at(offsets + middle * 4, 4)?;
                return match short.checked_sub(1 << 31) {
                    None => Some(short),
                    Some(long) => number_at(offsets + count * 4 + long * 8, 8),
                };
            }
        }
    }
    None
}

fn unpack(
    (pack, table): (&File, &File),
    mut offset: u64,
    id_length: usize,
    limit: usize,
) -> Option<Vec<u8>> {
    let (mut deltas, mut room) = (Vec::new(), 4 * limit);
    while deltas.len() <= MAX_DELTAS {
        let mut header = [0; HEADER];
        pack.read_at(&mut header, offset).ok()?;
        let mut rest = &header[..];
        skip_size(&mut rest)?;
        let base = match header[0] >> 4 & 7 {
            6 => Some(offset.checked_sub(take_offset(&mut rest)?)?),
            7 => Some(offset_of(table, rest.split_off(..id_length)?)?),
            _ => None,
        };
        let start = offset.checked_add((HEADER - rest.len()) as u64)?;
        let data = inflate(pack, start, limit)?;
        room = room.checked_sub(data.len())?;
        let Some(base) = base else {
            let mut deltas = deltas.iter().rev();
            return deltas.try_fold(data, |base, delta: &Vec<u8>| patch(&base, delta, limit));
        };
        deltas.push(data);
        offset = base;
    }
    None
}

fn skip_size(bytes: &mut &[u8]) -> Option<()> {
    while bytes.split_off_first()? & 0x80 != 0 {}
    Some(())
}

/// git's numbers of seven bits to the byte, the highest first.
pub(super) fn take_offset(bytes: &mut &[u8]) -> Option<u64> {
    let mut number = 0u64;
    loop {
        let byte = *bytes.split_off_first()?;
        number += u64::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(number);
        }
        number = number.checked_add(1)?.checked_mul(128)?;
    }
}

pub(super) fn patch(base: &[u8], mut delta: &[u8], limit: usize) -> Option<Vec<u8>> {
    skip_size(&mut delta)?;
    skip_size(&mut delta)?;
    let mut result = Vec::new();
    while let Some(&order) = delta.split_off_first() {
        if order & 0x80 == 0 {
            result.extend_from_slice(delta.split_off(..usize::from(order))?);
        } else {
            // Its bits tell which bytes of the start (four) and of the length (three) follow.
            let mut fields = 0;
            for bit in (0..7).filter(|bit| order >> bit & 1 == 1) {
                fields |= usize::from(*delta.split_off_first()?) << (8 * bit);
            }
            let length = Some(fields >> 32).filter(|&it| it > 0).unwrap_or(1 << 16);
            result.extend_from_slice(base.get(fields & 0xffff_ffff..)?.get(..length)?);
        }
        (result.len() <= limit).then_some(())?;
    }
    Some(result)
}
