//! Which nodes a job may use (Flux RFC 31).

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, VertexId};
use crate::text::{hostlist, idset};

const MAX_TERMS: usize = 1024;

/// An expression in postfix order. Empty means any node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Constraint(Vec<Term>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
enum Term {
    Property(String),
    Hosts(String),
    Ranks(String),
    Not,
    /// Joins this many values from the stack.
    All(u32),
    Any(u32),
}

/// The RFC's JSON form. Several operators in one object must all hold.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Expression {
    properties: Option<Vec<String>>,
    hostlist: Option<Vec<String>>,
    ranks: Option<Vec<String>>,
    and: Option<Vec<Expression>>,
    or: Option<Vec<Expression>>,
    not: Option<Vec<Expression>>,
}

impl Expression {
    pub(super) fn flatten(self) -> Result<Constraint, String> {
        let mut terms = Vec::new();
        self.emit(&mut terms)?;
        Ok(Constraint(terms))
    }

    fn emit(self, terms: &mut Vec<Term>) -> Result<(), String> {
        let mut operands = 0;
        for property in self.properties.into_iter().flatten() {
            let name = property.strip_prefix('^').unwrap_or(&property);
            if name.is_empty() || name.contains(|c| "!&'\"^`|()".contains(c)) {
                return Err(format!("`{property}` is not a valid property name"));
            }
            terms.push(Term::Property(name.to_owned()));
            terms.extend((name != property).then_some(Term::Not));
            operands += 1;
        }
        let hosts = self.hostlist.map(|lists| lists.into_iter().map(Term::Hosts).collect::<Vec<_>>());
        let ranks = self.ranks.map(|sets| sets.into_iter().map(Term::Ranks).collect());
        for sets in [hosts, ranks].into_iter().flatten() {
            let count = sets.len() as u32;
            terms.extend(sets.into_iter().chain([Term::Any(count)]));
            operands += 1;
        }
        // The RFC makes an empty `or` true, like an empty `and`.
        let or = self.or.filter(|operands| !operands.is_empty());
        for (list, any, negated) in [(self.and, false, false), (or, true, false), (self.not, false, true)] {
            let Some(list) = list else { continue };
            let count = list.len() as u32;
            list.into_iter().try_for_each(|operand| operand.emit(terms))?;
            terms.push(if any { Term::Any(count) } else { Term::All(count) });
            terms.extend(negated.then_some(Term::Not));
            operands += 1;
        }
        terms.push(Term::All(operands));
        Ok(())
    }
}

/// One bit per vertex. Only the bits of hosts mean anything.
#[derive(Clone, Debug)]
pub(crate) struct HostSet(Vec<u64>);

impl HostSet {
    pub(super) fn new(graph: &Graph, full: bool) -> Self {
        Self(vec![if full { u64::MAX } else { 0 }; graph.vertices().len().div_ceil(64)])
    }

    fn of(graph: &Graph, hosts: impl IntoIterator<Item = VertexId>) -> Self {
        let mut set = Self::new(graph, false);
        for host in hosts {
            set.0[host.index() / 64] |= 1 << (host.index() % 64);
        }
        set
    }

    pub(super) fn remove(&mut self, host: VertexId) {
        self.0[host.index() / 64] &= !(1 << (host.index() % 64));
    }

    pub(crate) fn contains(&self, host: VertexId) -> bool {
        self.0[host.index() / 64] >> (host.index() % 64) & 1 == 1
    }
}

impl Constraint {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn hosts(&self, graph: &Graph) -> Result<HostSet, String> {
        if self.0.len() > MAX_TERMS {
            return Err(format!("a constraint may have {MAX_TERMS} terms"));
        }
        let malformed = || "the constraint is malformed".to_owned();
        let mut stack: Vec<HostSet> = Vec::new();
        for term in &self.0 {
            let set = match term {
                Term::Property(name) => {
                    let has = |host: &VertexId| graph[*host].properties.iter().any(|(key, _)| key == name);
                    HostSet::of(graph, graph.hosts().iter().copied().filter(has))
                }
                Term::Hosts(list) => HostSet::of(
                    graph,
                    hostlist::expand(list)?.iter().flat_map(|name| graph.hosts_named(name)).copied(),
                ),
                Term::Ranks(set) => HostSet::of(
                    graph,
                    idset::ranges(set)?.into_iter().flat_map(|ranks| graph.hosts_ranked(ranks)),
                ),
                Term::Not => {
                    HostSet(stack.pop().ok_or_else(malformed)?.0.into_iter().map(|word| !word).collect())
                }
                Term::All(1) | Term::Any(1) => continue,
                Term::All(count) | Term::Any(count) => {
                    let all = matches!(term, Term::All(_));
                    let mut joined = HostSet::new(graph, all);
                    for operand in
                        stack.split_off(stack.len().checked_sub(*count as usize).ok_or_else(malformed)?)
                    {
                        for (word, other) in joined.0.iter_mut().zip(operand.0) {
                            *word = if all { *word & other } else { *word | other };
                        }
                    }
                    joined
                }
            };
            stack.push(set);
        }
        Ok(stack.pop().unwrap_or_else(|| HostSet::new(graph, true)))
    }
}

impl std::str::FromStr for Constraint {
    type Err = String;

    /// Reads RFC 35's text form: `host:node[0-3] and not (gpu or rank:7)`.
    fn from_str(text: &str) -> Result<Self, String> {
        let spaced = ["(", ")", "|", "&"]
            .iter()
            .fold(text.to_owned(), |text, sign| text.replace(sign, &format!(" {sign} ")));
        let mut tokens: Vec<&str> = spaced.split_whitespace().collect();
        tokens.dedup_by(|a, b| a == b && matches!(*a, "|" | "&"));
        if tokens.len() > Parser::MAX_TOKENS {
            return Err(format!("a constraint may have {} words", Parser::MAX_TOKENS));
        }
        let mut parser = Parser { tokens: &tokens, terms: Vec::new() };
        parser.any()?;
        match parser.tokens.first() {
            Some(token) => Err(format!("unexpected `{token}`")),
            None => Ok(Self(parser.terms)),
        }
    }
}

struct Parser<'a> {
    tokens: &'a [&'a str],
    terms: Vec<Term>,
}

impl Parser<'_> {
    /// Also bounds the recursion.
    const MAX_TOKENS: usize = 256;

    fn eat(&mut self, spellings: &[&str]) -> bool {
        let found = self.tokens.first().is_some_and(|token| spellings.contains(token));
        self.tokens = &self.tokens[found.into()..];
        found
    }

    fn any(&mut self) -> Result<(), String> {
        self.all()?;
        while self.eat(&["|", "or"]) {
            self.all()?;
            self.terms.push(Term::Any(2));
        }
        Ok(())
    }

    fn all(&mut self) -> Result<(), String> {
        self.one()?;
        while self.eat(&["&", "and"]) || !matches!(self.tokens.first(), None | Some(&(")" | "|" | "or"))) {
            self.one()?;
            self.terms.push(Term::All(2));
        }
        Ok(())
    }

    fn one(&mut self) -> Result<(), String> {
        if self.eat(&["not"]) {
            self.one()?;
            self.terms.push(Term::Not);
            return Ok(());
        }
        if self.eat(&["("]) {
            self.any()?;
            return if self.eat(&[")"]) { Ok(()) } else { Err("`(` is never closed".into()) };
        }
        let token =
            self.tokens.split_off_first().filter(|token| !matches!(**token, ")" | "|" | "&" | "or" | "and"));
        let token = token.ok_or("expected a property, `host:LIST` or `rank:IDS`")?;
        let word = token.strip_prefix(['-', '^']).unwrap_or(token);
        let (operator, operand) = word.split_once(':').unwrap_or(("properties", word));
        let operand = operand.trim_matches(['"', '\'']).to_owned();
        self.terms.push(match operator {
            "properties" => Term::Property(operand),
            "host" | "hosts" | "hostlist" => hostlist::expand(&operand).map(|_| Term::Hosts(operand))?,
            "rank" | "ranks" => idset::ranges(&operand).map(|_| Term::Ranks(operand))?,
            _ => return Err(format!("unknown operator `{operator}`; use host, rank or properties")),
        });
        self.terms.extend((word != *token).then_some(Term::Not));
        Ok(())
    }
}
