//! The tokens of protobuf's text format.

use flowstone_tensor::{Error, Result, error};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub(super) struct Lexer<'a> {
    text: &'a [u8],
    at: usize,
}

impl<'a> Lexer<'a> {
    pub(super) fn new(text: &'a [u8]) -> Lexer<'a> {
        Lexer { text: text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text), at: 0 }
    }

    /// The first byte of the next token.
    pub(super) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                b'#' => self.take_while(usize::MAX, |byte| !b"\r\n".contains(&byte)),
                space if space.is_ascii_whitespace() => self.take_while(1, |_| true),
                first => return Some(first),
            };
        }
    }

    /// Takes `symbol` if it comes next.
    pub(super) fn eat(&mut self, symbol: u8) -> bool {
        let found = self.peek() == Some(symbol);
        self.at += usize::from(found);
        found
    }

    pub(super) fn expect(&mut self, symbol: u8) -> Result<()> {
        if self.eat(symbol) { Ok(()) } else { Err(self.expected(&format!("'{}'", symbol as char))) }
    }

    /// A name, a number or a type URL.
    pub(super) fn word(&mut self, what: &str) -> Result<&'a str> {
        self.peek();
        match self.take_while(usize::MAX, |b| b.is_ascii_alphanumeric() || b"_.+-/".contains(&b)) {
            "" => Err(self.expected(what)),
            word => Ok(word),
        }
    }

    pub(super) fn at_string(&mut self) -> bool {
        matches!(self.peek(), Some(b'"' | b'\''))
    }

    /// One or more adjacent string literals.
    pub(super) fn string(&mut self) -> Result<Vec<u8>> {
        if !self.at_string() {
            return Err(self.expected("a quoted string"));
        }
        let mut value = Vec::new();
        while self.at_string() {
            let quote = self.next_in_string()?;
            loop {
                match self.next_in_string()? {
                    b'\\' => self.escape(&mut value)?,
                    byte if byte == quote => break,
                    byte => value.push(byte),
                }
            }
        }
        Ok(value)
    }

    fn next_in_string(&mut self) -> Result<u8> {
        let byte = self.text.get(self.at).filter(|&&byte| byte != b'\n');
        let byte = *byte.ok_or_else(|| self.expected("a closing quote"))?;
        self.at += 1;
        Ok(byte)
    }

    fn escape(&mut self, value: &mut Vec<u8>) -> Result<()> {
        let byte = match self.next_in_string()? {
            b'0'..=b'7' => {
                self.at -= 1;
                self.digits(3, 8)? as u8
            }
            b'x' | b'X' => self.digits(2, 16)? as u8,
            kind @ (b'u' | b'U') => {
                let code = self.digits(if kind == b'u' { 4 } else { 8 }, 16)?;
                let symbol = char::from_u32(code).ok_or_else(|| self.expected("a code point"))?;
                value.extend(symbol.encode_utf8(&mut [0; 4]).bytes());
                return Ok(());
            }
            b'a' => 7,
            b'b' => 8,
            b't' => b'\t',
            b'n' => b'\n',
            b'v' => 11,
            b'f' => 12,
            b'r' => b'\r',
            plain @ (b'\\' | b'\'' | b'"' | b'?') => plain,
            other => {
                return Err(self.fault(&format!("unknown escape '\\{}'", other.escape_ascii())));
            }
        };
        value.push(byte);
        Ok(())
    }

    fn digits(&mut self, most: usize, radix: u32) -> Result<u32> {
        let digits = self.take_while(most, |byte| char::from(byte).is_digit(radix));
        u32::from_str_radix(digits, radix).map_err(|_| self.expected("a digit"))
    }

    fn take_while(&mut self, most: usize, wanted: impl Fn(u8) -> bool) -> &'a str {
        let rest = &self.text[self.at..];
        let length = rest.iter().take(most).take_while(|&&byte| wanted(byte)).count();
        self.at += length;
        str::from_utf8(&rest[..length]).unwrap_or_default()
    }

    pub(super) fn expected(&self, what: &str) -> Error {
        match self.text.get(self.at) {
            Some(byte) => self.fault(&format!("expected {what}, got '{}'", byte.escape_ascii())),
            None => error!(DataLoss, "the text is truncated: it ends where {what} should be"),
        }
    }

    pub(super) fn fault(&self, message: &str) -> Error {
        let line = 1 + self.text[..self.at].iter().filter(|&&byte| byte == b'\n').count();
        error!(InvalidArgument, "line {line}: {message}")
    }
}
