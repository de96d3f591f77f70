//! Parses the constraint syntax of `--requires` (Flux RFC 35), as in `host:node[0-3] and not (gpu or
//! rank:7)`.

use super::Constraint;
use super::constraint::{ConstraintBuilder, ConstraintOp};
use crate::text::{MAX_DEPTH, SyntaxError, idset, spelling};

const OPERATORS: [&str; 6] = ["properties", "host", "hosts", "hostlist", "rank", "ranks"];

impl std::str::FromStr for Constraint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parser = Parser { text, at: 0, builder: ConstraintBuilder::default() };
        parser.whole_text().map_err(|error| error.in_text(text).to_string())?;
        Ok(parser.builder.finish())
    }
}

/// A recursive-descent parser that appends operations to `builder` in postfix order.
struct Parser<'a> {
    text: &'a str,
    /// The byte offset of the first unread character.
    at: usize,
    builder: ConstraintBuilder,
}

fn ends_word(c: char) -> bool {
    c.is_whitespace() || "()|&".contains(c)
}

impl<'a> Parser<'a> {
    /// Skips whitespace, and returns the text that is still unread.
    fn rest(&mut self) -> &'a str {
        let rest = self.text[self.at..].trim_start();
        self.at = self.text.len() - rest.len();
        rest
    }

    /// If the next token is one of `spellings`, returns its length without consuming it. A keyword must be a
    /// whole word, so `not-ready` and `order` are not `not` and `or`.
    fn peek(&mut self, spellings: &[&str]) -> Option<usize> {
        let rest = self.rest();
        let whole = |after: &str| after.chars().next().is_none_or(|c| ends_word(c) || "'\"".contains(c));
        let found = spellings.iter().find(|spelling| {
            rest.strip_prefix(**spelling)
                .is_some_and(|after| !spelling.starts_with(char::is_alphabetic) || whole(after))
        });
        found.map(|spelling| spelling.len())
    }

    /// Consumes the next token if it is one of `spellings`, and returns whether it was.
    fn eat(&mut self, spellings: &[&str]) -> bool {
        let Some(length) = self.peek(spellings) else { return false };
        self.at += length;
        true
    }

    fn push(&mut self, op: ConstraintOp) -> Result<(), SyntaxError> {
        self.builder.push(op).map_err(|why| SyntaxError::new(self.at, why))
    }

    /// Parses one expression, and checks that nothing follows it.
    fn whole_text(&mut self) -> Result<(), SyntaxError> {
        self.disjunction(0)?;
        if !self.rest().is_empty() {
            return Err(SyntaxError::new(self.at, "`)` closes nothing"));
        }
        Ok(())
    }

    /// Parses operands joined by `or`, which binds least tightly.
    fn disjunction(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.conjunction(depth)?;
        let mut count = 1;
        while self.eat(&["||", "|", "or"]) {
            self.conjunction(depth)?;
            count += 1;
        }
        self.push(ConstraintOp::Any(count))
    }

    /// Parses operands joined by `and`, or merely written one after another.
    fn conjunction(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.operand(depth)?;
        let mut count = 1;
        while self.eat(&["&&", "&", "and"])
            || !(self.rest().is_empty() || self.peek(&[")", "|", "or"]).is_some())
        {
            self.operand(depth)?;
            count += 1;
        }
        self.push(ConstraintOp::All(count))
    }

    /// Parses a test, a negation or an expression in parentheses.
    fn operand(&mut self, depth: usize) -> Result<(), SyntaxError> {
        self.rest();
        let start = self.at;
        if depth > MAX_DEPTH {
            return Err(SyntaxError::too_deep(start));
        }
        if self.eat(&["("]) {
            self.disjunction(depth + 1)?;
            return if self.eat(&[")"]) {
                Ok(())
            } else {
                Err(SyntaxError::new(start, "`(` is never closed"))
            };
        }
        if self.eat(&["not"]) {
            self.operand(depth + 1)?;
        } else if !self.eat(&["-"]) {
            return self.test();
        } else if self.peek(&["("]).is_some() {
            return Err(SyntaxError::new(start, "`-` negates one term; write `not (...)`"));
        } else {
            self.test()?;
        }
        self.push(ConstraintOp::Not)
    }

    /// Parses one test, such as `gpu`, `host:node1` or `rank:0-3`.
    fn test(&mut self) -> Result<(), SyntaxError> {
        if self.rest().is_empty() || self.peek(&[")", "|", "&", "-", "or", "and", "not"]).is_some() {
            return Err(SyntaxError::new(self.at, "expected a property, `host:LIST` or `rank:IDS`"));
        }
        let start = self.at;
        let word = self.word()?;
        let (operator, operand) = word.split_once(':').unwrap_or(("properties", &word));
        self.push_test(operator, operand).map_err(|why| SyntaxError::new(start, why))
    }

    /// Reads a word, which ends at whitespace or one of `()|&` outside quotes. The quotes are dropped.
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

    /// Appends the operations for the test `operator:operand`.
    fn push_test(&mut self, operator: &str, operand: &str) -> Result<(), String> {
        let op = match operator {
            _ if !OPERATORS.contains(&operator) => {
                return Err(spelling::unknown_word("operator", operator, &OPERATORS));
            }
            _ if operand.is_empty() => return Err(format!("`{operator}:` needs a value")),
            "properties" => {
                for property in operand.split(',') {
                    self.builder.property(property)?;
                }
                ConstraintOp::All(operand.split(',').count() as u32)
            }
            "rank" | "ranks" => {
                idset::ranges(operand)?;
                ConstraintOp::Ranks(operand.to_owned())
            }
            _ => {
                self.builder.count_hosts(operand)?;
                ConstraintOp::Hosts(operand.to_owned())
            }
        };
        self.builder.push(op)
    }
}
