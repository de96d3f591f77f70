//! Constraints as typed after `--requires` (Flux RFC 35): `host:node[0-3] and not (gpu or rank:7)`.

use super::Constraint;
use super::constraint::{ConstraintBuilder, ConstraintOp};
use crate::text::{MAX_DEPTH, SyntaxError, idset, spelling};

const OPERATORS: [&str; 6] = ["properties", "host", "hosts", "hostlist", "rank", "ranks"];

impl std::str::FromStr for Constraint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { text, at: 0, builder: ConstraintBuilder::default() };
        let read = parser.any(0).and_then(|()| match parser.rest() {
            "" => Ok(()),
            _ => Err(SyntaxError::new(parser.at, "`)` closes nothing")),
        });
        read.map_err(|mistake| mistake.in_text(text).to_string())?;
        Ok(parser.builder.finish())
    }
}

struct Parser<'a> {
    text: &'a str,
    at: usize,
    builder: ConstraintBuilder,
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "()|&".contains(c)
}

impl<'a> Parser<'a> {
    /// Moves to the next token.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    /// The length of the next token, if it is one of these. `not-ready` and `order` are not keywords.
    fn sees(&mut self, spellings: &[&str]) -> Option<usize> {
        let rest = self.rest();
        let whole = |after: &str| after.chars().next().is_none_or(|c| ends_word(c) || "'\"".contains(c));
        let found = spellings.iter().find(|spelling| {
            rest.strip_prefix(**spelling)
                .is_some_and(|after| !spelling.starts_with(char::is_alphabetic) || whole(after))
        });
        found.map(|spelling| spelling.len())
    }

    fn eat(&mut self, spellings: &[&str]) -> bool {
        self.sees(spellings).inspect(|length| self.at += length).is_some()
    }

    fn push(&mut self, interval: ConstraintOp) -> Result<(), SyntaxError> {
        self.builder.push(interval).map_err(|why| SyntaxError::new(self.at, why))
    }

    fn any(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.all(depth)?;
        let mut count = 1;
        while self.eat(&["||", "|", "or"]) {
            self.all(depth)?;
            count += 1;
        }
        self.push(ConstraintOp::Any(count))
    }

    fn all(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.one(depth)?;
        let mut count = 1;
        while self.eat(&["&&", "&", "and"])
            || !(self.rest().is_empty() || self.sees(&[")", "|", "or"]).is_some())
        {
            self.one(depth)?;
            count += 1;
        }
        self.push(ConstraintOp::All(count))
    }

    fn one(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.rest();
        let start = self.at;
        if depth > MAX_DEPTH {
            return Err(SyntaxError::too_deep(start));
        }
        if self.eat(&["("]) {
            self.any(depth + 1)?;
            return if self.eat(&[")"]) {
                Ok(())
            } else {
                Err(SyntaxError::new(start, "`(` is never closed"))
            };
        }
        if self.eat(&["not"]) {
            self.one(depth + 1)?;
        } else if !self.eat(&["-"]) {
            return self.term();
        } else if self.sees(&["("]).is_some() {
            return Err(SyntaxError::new(start, "`-` negates one term; write `not (...)`"));
        } else {
            self.term()?;
        }
        self.push(ConstraintOp::Not)
    }

    fn term(&mut self) -> Result<(), SyntaxError> {
        if self.rest().is_empty() || self.sees(&[")", "|", "&", "-", "or", "and", "not"]).is_some() {
            return Err(SyntaxError::new(self.at, "expected a property, `host:LIST` or `rank:IDS`"));
        }
        let start = self.at;
        let word = self.word()?;
        let (operator, operand) = word.split_once(':').unwrap_or(("properties", &word));
        self.apply(operator, operand).map_err(|why| SyntaxError::new(start, why))
    }

    /// Reads up to a space or a sign that is outside quotes, and drops the quotes.
    fn word(&mut self) -> Result<String, SyntaxError> {
        let mut word = String::new();
        while let Some(c) = self.text[self.at..].chars().next().filter(|&c| !ends_word(c)) {
            if matches!(c, '\'' | '"') {
                let quoted = self.text[self.at + 1..].split_once(c);
                let (quoted, _) =
                    quoted.ok_or_else(|| SyntaxError::new(self.at, format!("`{c}` is never closed")))?;
                word.push_str(quoted);
                self.at += quoted.len() + 2;
            } else {
                word.push(c);
                self.at += c.len_utf8();
            }
        }
        Ok(word)
    }

    fn apply(&mut self, operator: &str, operand: &str) -> Result<(), String> {
        let interval = match operator {
            _ if !OPERATORS.contains(&operator) => {
                return Err(spelling::unknown("operator", operator, &OPERATORS));
            }
            _ if operand.is_empty() => return Err(format!("`{operator}:` needs a value")),
            "properties" => {
                for property in operand.split(',') {
                    self.builder.property(property)?;
                }
                ConstraintOp::All(operand.split(',').count() as u32)
            }
            "rank" | "ranks" => idset::ranges(operand).map(|_| ConstraintOp::Ranks(operand.to_owned()))?,
            _ => self.builder.count_hosts(operand).map(|()| ConstraintOp::Hosts(operand.to_owned()))?,
        };
        self.builder.push(interval)
    }
}
