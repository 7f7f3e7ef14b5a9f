//! A file's lines, whatever ends them, each of a bounded size.

use std::io::BufRead;

use super::problem::Problem;

pub const LONGEST: usize = 1 << 20;
pub const TOO_LONG: &str =
    "it is longer than 1 MiB, the most that one job may be; send a link to large data instead";
pub const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8, or name its encoding, as \
    in --encoding windows-1252 or utf-16";

/// Yields each line with its number. A problem is the last thing yielded.
pub struct Lines<R> {
    reader: Option<R>,
    number: u64,
    after_return: bool,
}

impl<R: BufRead> Lines<R> {
    pub fn new(reader: R) -> Lines<R> {
        Lines {
            reader: Some(reader),
            number: 0,
            after_return: false,
        }
    }

    fn read(&mut self) -> Result<Option<String>, String> {
        let Some(reader) = &mut self.reader else {
            return Ok(None);
        };
        let mut line = Vec::new();
        loop {
            let buffer = reader
                .fill_buf()
                .map_err(|error| format!("cannot read it: {error}"))?;
            if std::mem::take(&mut self.after_return) && buffer.starts_with(b"\n") {
                reader.consume(1);
                continue;
            }
            if buffer.is_empty() && line.is_empty() {
                return Ok(None);
            }
            let end = buffer.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let taken = end.unwrap_or(buffer.len());
            let is_whole = end.is_some() || buffer.is_empty();
            if line.len() + taken > LONGEST {
                return Err(TOO_LONG.into());
            }
            line.extend(&buffer[..taken]);
            self.after_return = buffer.get(taken) == Some(&b'\r');
            reader.consume(taken + usize::from(end.is_some()));
            if is_whole {
                return Ok(Some(text_of(&line)?.into()));
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = Result<(u64, String), Problem>;

    fn next(&mut self) -> Option<Self::Item> {
        self.number += 1;
        let line = self.number;
        let read = self
            .read()
            .inspect_err(|_| self.reader = None)
            .transpose()?;
        // Files joined with `cat` have a byte-order mark at each seam.
        let unmarked = |text: String| {
            text.strip_prefix('\u{feff}')
                .map(String::from)
                .unwrap_or(text)
        };
        Some(
            read.map(|text| (line, unmarked(text)))
                .map_err(|cause| Problem { line, cause }),
        )
    }
}

/// UTF-16 is full of zeroes, and would otherwise pass for UTF-8.
pub fn text_of(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| NOT_UTF8.into())
}

pub fn line_ends(bytes: &[u8]) -> u64 {
    let singles = bytes
        .iter()
        .filter(|byte| matches!(byte, b'\r' | b'\n'))
        .count();
    let pairs = bytes
        .iter()
        .zip(bytes.iter().skip(1))
        .filter(|pair| *pair == (&b'\r', &b'\n'))
        .count();
    (singles - pairs) as u64
}

/// What follows the first `count` lines.
pub fn after_lines(mut bytes: &[u8], count: u64) -> &[u8] {
    for _ in 0..count {
        let Some(end) = bytes.iter().position(|byte| matches!(byte, b'\r' | b'\n')) else {
            return &[];
        };
        bytes = bytes[end..]
            .strip_prefix(b"\r\n")
            .unwrap_or(&bytes[end + 1..]);
    }
    bytes
}
#[cfg(test)]
mod tests {
    use std::io::{BufReader, repeat};

    use super::*;

    #[test]
    fn every_line_end_counts_once_however_the_reads_fall() {
        for capacity in 1..8 {
            let reader =
                BufReader::with_capacity(capacity, "\u{feff}a\r\n\r\nb\rc\n\nd".as_bytes());
            let lines: Vec<_> = Lines::new(reader).map(|line| line.unwrap().1).collect();
            assert_eq!(lines, ["a", "", "b", "c", "", "d"]);
        }
    }

    #[test]
    fn an_endless_line_is_refused() {
        let read: Vec<_> = Lines::new(BufReader::new(repeat(b'x'))).collect();
        assert_eq!(
            read,
            [Err(Problem {
                line: 1,
                cause: TOO_LONG.into()
            })]
        );
    }
}
