//! What a tool tells the model. All of it may come from the sandbox, so all of it is bounded.

use launch::Error;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::json;

use super::scaler;

/// For each part of an answer, such as one stream.
const MAX_TEXT: usize = 16_000;
/// For a whole answer as JSON. Claude Desktop refuses more than 1 MB.
const MAX_RESULT: usize = 1_000_000;
/// For what surrounds an image, and a note on it.
const IMAGE_MARGIN: usize = 1000;
const MAX_IMAGES: usize = 10;

/// Keeps the start and the end of any amount of output.
#[derive(Default)]
pub(super) struct Excerpt {
    kept: Vec<u8>,
    cut: usize,
}

impl Excerpt {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.kept.extend(bytes);
        if let Some(excess) = self.kept.len().checked_sub(MAX_TEXT) {
            self.kept.drain(MAX_TEXT / 2..MAX_TEXT / 2 + excess);
            self.cut += excess;
        }
    }

    pub(super) fn text(&self) -> String {
        if self.cut == 0 {
            return String::from_utf8_lossy(&self.kept).into();
        }
        let (mut head, mut tail) = self.kept.split_at(MAX_TEXT / 2);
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

/// The images as the sandbox gave them.
#[derive(Default)]
pub(super) struct Images {
    kept: Vec<Vec<u8>>,
    left_out: usize,
}

impl Images {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        let held: usize = self.kept.iter().map(Vec::len).sum();
        match self.kept.len() < MAX_IMAGES && held + bytes.len() <= scaler::MAX_INPUT {
            true => self.kept.push(bytes.into()),
            false => self.left_out += 1,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.kept.is_empty()
    }

    /// The blocks, which take `room` bytes at most, and notes on what they lack.
    fn fit(self, mut room: usize) -> (Vec<ContentBlock>, Vec<String>) {
        let (mut shown, mut notes) = (Vec::new(), Vec::new());
        let mut images = Vec::from_iter((1..).zip(self.kept));
        room = room.saturating_sub(IMAGE_MARGIN * (images.len() + 1));
        // The small ones go first, and leave the rest of their share to the large.
        images.sort_by_key(|(_, bytes)| bytes.len());
        for (done, (number, bytes)) in images.iter().enumerate() {
            match scaler::fit(bytes, room / (images.len() - done)) {
                Ok(image) => {
                    let [(width, height), now] = image.sizes;
                    if now != (width, height) {
                        notes.push(format!(
                            "image {number} is scaled from {width}x{height} to {}x{} pixels",
                            now.0, now.1
                        ));
                    }
                    room = room.saturating_sub(image.base64.len());
                    let media_type = if image.is_jpeg {
                        "image/jpeg"
                    } else {
                        "image/png"
                    };
                    shown.push((number, ContentBlock::image(image.base64, media_type)));
                }
                Err(why) => notes.push(format!(
                    "image {number} is left out: {:.150}",
                    why.to_string()
                )),
            }
        }
        if let count @ 1.. = self.left_out {
            notes.push(format!(
                "{count} more of the images left out; a call shows {MAX_IMAGES} at most, \
                 of {} MiB in all",
                scaler::MAX_INPUT >> 20
            ));
        }
        shown.sort_by_key(|&(number, _)| number);
        (shown.into_iter().map(|(_, block)| block).collect(), notes)
    }
}

/// The values that a cell shows, each in the form that a model reads best.
#[derive(Default)]
pub(super) struct Values {
    pub(super) text: Excerpt,
    pub(super) images: Images,
}

impl Values {
    /// Takes one value's forms, by media type.
    pub(super) fn add(&mut self, forms: &[(&str, &[u8])]) {
        let first = |types: &[&str]| {
            (types.iter()).find_map(|wanted| forms.iter().find(|(it, _)| it == wanted).copied())
        };
        if let Some((_, image)) = first(&["image/png", "image/jpeg", "image/webp", "image/gif"]) {
            return self.images.add(image);
        }
        if let Some((_, markdown)) = first(&["text/markdown"]) {
            return self.say(markdown);
        }
        let plain = first(&["text/plain"]).map_or(&[][..], |(_, text)| text);
        if !plain.is_empty() {
            self.say(plain);
        }
        let other = || forms.iter().find(|(it, _)| *it != "text/plain").copied();
        let Some((media_type, form)) = first(&["image/svg+xml", "text/html"]).or_else(other) else {
            return;
        };
        match str::from_utf8(form) {
            // A table's repr has the same content, in fewer tokens.
            Ok(html) if plain.contains(&b'\n') && html.contains("<table") => {}
            Ok(text) if text.len() <= MAX_TEXT / 2 => {
                self.say(format!("[{media_type:.100}]\n{}", text.trim()).as_bytes());
            }
            _ => self.say(
                format!(
                    "[hutch: its {media_type:.100} form, of {} bytes, is not shown; save it to \
                     a file, or show a chart as a PNG]",
                    form.len()
                )
                .as_bytes(),
            ),
        }
    }

    fn say(&mut self, text: &[u8]) {
        self.text.add(text);
        self.text.add(b"\n");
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
        if !errors.kept.is_empty() {
            self.say("[stderr]");
            self.say(&errors.text());
        }
    }

    /// It may block, on the images.
    pub(super) fn finish(mut self) -> CallToolResult {
        let room = MAX_RESULT.saturating_sub(json!(self.text).to_string().len());
        let (mut content, notes) = std::mem::take(&mut self.images).fit(room);
        self.note(notes);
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
