//! What a tool tells the model. All of it may come from the sandbox, so all of it is bounded.

use base64::{Engine, engine::general_purpose::STANDARD};
use launch::Error;
use rmcp::model::{CallToolResult, ContentBlock};

/// For each part of an answer, such as one stream.
pub(super) const MAX_TEXT: usize = 16_000;
/// For an answer's images together. In base64 that is 5 MB, the most that some models take.
pub(super) const MAX_IMAGE_BYTES: usize = 3_750_000;
const MAX_IMAGES: usize = 10;

/// Keeps the start and the end of any amount of output.
pub(super) struct Excerpt {
    kept: Vec<u8>,
    cut: usize,
    room: usize,
}

impl Default for Excerpt {
    fn default() -> Self {
        Self::with_room(MAX_TEXT)
    }
}

impl Excerpt {
    pub(super) fn with_room(room: usize) -> Self {
        let (kept, cut) = (Vec::new(), 0);
        Self { kept, cut, room }
    }

    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
        if let Some(excess) = self.kept.len().checked_sub(self.room) {
            self.kept.drain(self.room / 2..self.room / 2 + excess);
            self.cut += excess;
        }
    }

    /// `None` if some were cut.
    pub(super) fn whole(&self) -> Option<&[u8]> {
        (self.cut == 0).then_some(&self.kept)
    }

    pub(super) fn text(&self) -> String {
        if self.cut == 0 {
            return String::from_utf8_lossy(&self.kept).into();
        }
        let (mut head, mut tail) = self.kept.split_at(self.room / 2);
        // Half a line could be misread, so lines of a usual length are kept whole.
        let is_line_end = |byte: &u8| *byte == b'\n';
        if let Some(rest) = head.iter().rev().take(200).position(is_line_end) {
            head = &head[..head.len() - rest];
        }
        if let Some(end) = tail.iter().take(200).position(is_line_end) {
            tail = &tail[end + 1..];
        }
        let cut = self.cut + self.kept.len() - head.len() - tail.len();
        let [head, tail] = [head, tail].map(String::from_utf8_lossy);
        let head = head.strip_suffix('\n').unwrap_or(&head);
        format!("{head}\n[hutch: {cut} bytes cut here]\n{tail}")
    }
}

#[derive(Default)]
pub(super) struct Images {
    shown: Vec<ContentBlock>,
    bytes: usize,
    left_out: usize,
}

impl Images {
    /// False if the bytes are no image that models take. A wrong type could fail a whole chat.
    pub(super) fn add(&mut self, bytes: &[u8]) -> bool {
        let media_type = match bytes {
            [0x89, b'P', b'N', b'G', ..] => "image/png",
            [0xff, 0xd8, 0xff, ..] => "image/jpeg",
            [b'G', b'I', b'F', b'8', ..] => "image/gif",
            _ if bytes.starts_with(b"RIFF") && bytes.get(8..12) == Some(b"WEBP") => "image/webp",
            _ => return false,
        };
        if self.shown.len() == MAX_IMAGES || self.bytes + bytes.len() > MAX_IMAGE_BYTES {
            self.left_out += 1;
        } else {
            self.bytes += bytes.len();
            (self.shown).push(ContentBlock::image(STANDARD.encode(bytes), media_type));
        }
        true
    }
}

#[derive(Default)]
pub(super) struct ToolResult {
    text: String,
    pub(super) images: Images,
    pub(super) failed: bool,
}

impl ToolResult {
    pub(super) fn saying(text: String) -> Self {
        Self {
            text,
            ..Self::default()
        }
    }

    pub(super) fn failure(why: Error) -> Self {
        let mut answer = Self::default();
        answer.fail(&why.to_string());
        answer
    }

    /// Takes text that is bounded already.
    pub(super) fn say(&mut self, text: &str) {
        if !text.is_empty() && !self.text.is_empty() && !self.text.ends_with('\n') {
            self.text.push('\n');
        }
        self.text.push_str(text);
    }

    fn say_excerpt(&mut self, text: &str) {
        let mut excerpt = Excerpt::default();
        excerpt.add(text.as_bytes());
        self.say(&excerpt.text());
    }

    pub(super) fn fail(&mut self, why: &str) {
        self.failed = true;
        self.say_excerpt(why);
    }

    pub(super) fn note(&mut self, notes: impl IntoIterator<Item = String>) {
        let lines: String = (notes.into_iter().map(|it| format!("[hutch: {it}]\n"))).collect();
        self.say_excerpt(&lines);
    }

    pub(super) fn streams(&mut self, [output, errors]: &[Excerpt; 2]) {
        self.say(&output.text());
        if errors.whole() != Some(&[]) {
            self.say("[stderr]");
            self.say(&errors.text());
        }
    }

    pub(super) fn finish(mut self) -> CallToolResult {
        if let count @ 1.. = self.images.left_out {
            self.note([format!(
                "{count} of the images left out; a call shows {MAX_IMAGES} at most, \
                 of {MAX_IMAGE_BYTES} bytes in all"
            )]);
        }
        let mut content = self.images.shown;
        if !self.text.trim().is_empty() {
            content.insert(0, ContentBlock::text(self.text));
        } else if content.is_empty() {
            content.push(ContentBlock::text("[no output]"));
        }
        match self.failed {
            true => CallToolResult::error(content),
            false => CallToolResult::success(content),
        }
    }
}
