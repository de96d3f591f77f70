//! Follows a recipe without making its resources, so that one that is too large is refused at once.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::rc::Rc;

use super::recipe::{Generator, Method, Template};
use crate::formats::graph::xml_elements::mistake;
use crate::formats::graph::{MAX_RESOURCES, too_many_resources};
use crate::graph::{MAX_DEPTH, MAX_VERTICES, too_many_vertices};
use crate::text::ParseError;

/// The sources, candidates and pairs of all associations.
const MAX_ASSOCIATED: usize = 1 << 22;

/// Some resources, by their positions in the order of generation.
#[derive(Clone)]
pub(super) enum Set {
    Range(Range<u32>),
    List(Rc<[u32]>),
}

impl Set {
    pub(super) fn len(&self) -> u32 {
        match self {
            Self::Range(range) => range.len() as u32,
            Self::List(list) => list.len() as u32,
        }
    }

    pub(super) fn get(&self, index: u32) -> u32 {
        match self {
            Self::Range(range) => range.start + index,
            Self::List(list) => list[index as usize],
        }
    }
}

/// A root, or the resources of one `MULTIPLY` step: `scale` of them for each source in turn.
pub(super) struct Batch<'a> {
    pub(super) mould: &'a Template<'a>,
    pub(super) positions: Range<u32>,
    /// `None` for a root.
    pub(super) sources: Option<Set>,
    pub(super) scale: u32,
    /// The subsystem of the edges from the sources.
    pub(super) edges: &'a str,
    start: i64,
    stride: i64,
    /// Ids start again after this many resources.
    period: u64,
    first_rank: Option<i64>,
}

impl Batch<'_> {
    pub(super) fn id(&self, position: u32) -> i64 {
        self.start + (u64::from(position - self.positions.start) % self.period) as i64 * self.stride
    }

    /// Only nodes have ranks.
    pub(super) fn rank(&self, position: u32) -> i64 {
        self.first_rank.map_or(-1, |first| first + i64::from(position - self.positions.start))
    }

    pub(super) fn parent(&self, position: u32) -> Option<u32> {
        Some(self.sources.as_ref()?.get((position - self.positions.start) / self.scale))
    }

    /// Whether siblings differ only in ids that rise by one. An id of -1 is left out of the name.
    pub(super) fn is_regular(&self) -> bool {
        self.stride == 1 && self.start >= 0 && self.first_rank.is_none()
    }
}

#[derive(Default)]
pub(super) struct Plan<'a> {
    pub(super) batches: Vec<Batch<'a>>,
    /// The edges that associations add to each subsystem, as parent and child.
    pub(super) joins: BTreeMap<&'a str, Vec<(u32, u32)>>,
    /// The first parent that an association gave each resource in a subsystem.
    adopters: BTreeMap<&'a str, HashMap<u32, u32>>,
    by_kind: BTreeMap<&'a str, Vec<Range<u32>>>,
    roots: BTreeMap<&'a str, u32>,
    /// The scales of the steps above the current one, innermost last.
    scales: Vec<u32>,
    ranks: i64,
    vertices: usize,
    associated: usize,
}

impl<'a> Plan<'a> {
    /// Ids and ranks depend on the order of the steps: depth first, entering each mould only once.
    pub(super) fn new(moulds: &'a [Template<'a>]) -> Result<Self, ParseError> {
        let mut plan = Self::default();
        let mut seen = vec![false; moulds.len()];
        // Starting at the roots lets a file list its nodes in any order.
        for (start, root) in moulds.iter().enumerate().filter(|(_, template)| template.root) {
            if std::mem::replace(&mut seen[start], true) {
                continue;
            }
            let mut stack =
                vec![(plan.root(root).map_err(|why| mistake(root.element, why))?, root.generators.iter())];
            while let Some((sources, steps)) = stack.last_mut() {
                let Some(step) = steps.next() else {
                    // Fluxion drops a scale even on leaving an association, which added none.
                    plan.scales.pop();
                    stack.pop();
                    continue;
                };
                if !std::mem::replace(&mut seen[step.target], true) {
                    let target = &moulds[step.target];
                    let made =
                        plan.follow(sources, step, target).map_err(|why| mistake(step.element, why))?;
                    stack.push((made, target.generators.iter()));
                }
            }
        }
        Ok(plan)
    }

    /// The roots of one subsystem are all the same resource.
    fn root(&mut self, template: &'a Template<'a>) -> Result<Set, String> {
        if let Some(&root) = self.roots.get(template.subsystem) {
            return Ok(Set::Range(root..root + 1));
        }
        let made = self.add(template, None, 1, template.subsystem, (0, 1, 1))?;
        self.roots.insert(template.subsystem, made.get(0));
        Ok(made)
    }

    fn follow(
        &mut self,
        sources: &Set,
        step: &Generator<'a>,
        target: &'a Template<'a>,
    ) -> Result<Set, String> {
        match step.method {
            Method::Multiply { scale, scope, start, stride } => {
                let scales = self.scales.iter().rev().take(scope.clamp(0, MAX_DEPTH.into()) as usize);
                let period =
                    scales.fold(u64::from(scale), |product, &scale| product.saturating_mul(scale.into()));
                let ids = match scope {
                    ..0 => (-1, 0, 1),
                    0 => (start, 1, period.max(1)),
                    _ => (start, stride, period.max(1)),
                };
                self.scales.push(scale);
                self.add(target, Some(sources.clone()), scale, step.subsystem, ids)
            }
            Method::Associate => self.associate(sources, step, target, |_, _| None, |_, _| None),
            Method::AssociateByPath { subsystem, source_up, target_up } => {
                let above = |levels: i64| {
                    move |plan: &Self, position| plan.lineage(position, subsystem).nth(levels as usize)
                };
                self.associate(sources, step, target, above(source_up), above(target_up))
            }
        }
    }

    fn add(
        &mut self,
        template: &'a Template<'a>,
        sources: Option<Set>,
        scale: u32,
        edges: &'a str,
        (start, stride, period): (i64, i64, u64),
    ) -> Result<Set, String> {
        let first = self.batches.last().map_or(0, |batch| batch.positions.end);
        let parents = sources.as_ref().map_or(1, Set::len);
        let count = parents.checked_mul(scale).filter(|&count| count <= MAX_RESOURCES - first);
        let positions = first..first + count.ok_or_else(too_many_resources)?;
        if !positions.is_empty() {
            let first_rank = (template.kind == "node").then_some(self.ranks);
            self.ranks += first_rank.map_or(0, |_| positions.len() as i64);
            let positions = positions.clone();
            let batch = Batch {
                mould: template,
                positions,
                sources,
                scale,
                edges,
                start,
                stride,
                period,
                first_rank,
            };
            let each =
                if batch.is_regular() && template.generators.is_empty() { scale.div_ceil(64) } else { scale };
            self.vertices += (parents * each) as usize;
            if self.vertices > MAX_VERTICES {
                return Err(too_many_vertices());
            }
            self.by_kind.entry(template.kind).or_default().push(batch.positions.clone());
            self.batches.push(batch);
        }
        Ok(Set::Range(positions))
    }

    /// Joins each source to the resources of the target's type that have the same key.
    fn associate(
        &mut self,
        sources: &Set,
        step: &Generator<'a>,
        target: &Template<'a>,
        source_key: impl Fn(&Self, u32) -> Option<u32>,
        target_key: impl Fn(&Self, u32) -> Option<u32>,
    ) -> Result<Set, String> {
        let ranges = self.by_kind.get(target.kind).cloned().unwrap_or_default();
        self.spend(sources.len() as usize + ranges.iter().map(Range::len).sum::<usize>())?;
        let mut candidates = BTreeMap::<_, Vec<u32>>::new();
        for position in ranges.into_iter().flatten() {
            candidates.entry(target_key(self, position)).or_default().push(position);
        }
        let mut pairs = Vec::new();
        for source in (0..sources.len()).map(|index| sources.get(index)) {
            let children = candidates.get(&source_key(self, source)).map_or(&[][..], Vec::as_slice);
            self.spend(children.len())?;
            pairs.extend(children.iter().map(|&child| (source, child)));
        }
        let adopters = self.adopters.entry(step.subsystem).or_default();
        for &(parent, child) in &pairs {
            adopters.entry(child).or_insert(parent);
        }
        self.joins.entry(step.subsystem).or_default().extend(&pairs);
        Ok(Set::List(pairs.into_iter().map(|(_, child)| child).collect()))
    }

    fn spend(&mut self, count: usize) -> Result<(), String> {
        self.associated += count;
        if self.associated > MAX_ASSOCIATED {
            return Err(format!("a recipe's associations may involve {MAX_ASSOCIATED} resources and pairs"));
        }
        Ok(())
    }

    pub(super) fn batch(&self, position: u32) -> &Batch<'a> {
        &self.batches[self.batches.partition_point(|batch| batch.positions.end <= position)]
    }

    /// A resource and then its ancestors in a subsystem; nothing if it is not in that subsystem.
    pub(super) fn lineage(&self, position: u32, subsystem: &str) -> impl Iterator<Item = u32> {
        let is_native = move |position| self.batch(position).mould.subsystem == subsystem;
        let adopter = move |position| self.adopters.get(subsystem)?.get(&position).copied();
        let parent = move |&position: &u32| {
            if is_native(position) { self.batch(position).parent(position) } else { adopter(position) }
        };
        let first = Some(position).filter(|&position| is_native(position) || adopter(position).is_some());
        std::iter::successors(first, parent).take(MAX_DEPTH.into())
    }
}
