//! Works out which resources a GRUG recipe generates, without making them, so that a recipe that is too large
//! is refused at once. A resource is identified by its position in the order of generation.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::rc::Rc;

use super::recipe::{Generator, Method, Template};
use crate::formats::graph::xml_elements::error_at;
use crate::formats::graph::{MAX_RESOURCES, too_many_resources};
use crate::graph::{MAX_DEPTH, MAX_VERTICES, too_many_vertices};
use crate::text::ParseError;

/// The limit on the work of all associations together: their sources, their candidate targets and the pairs
/// that they join.
const MAX_ASSOCIATED: usize = 1 << 22;

/// A list of resources, by position.
#[derive(Clone)]
pub(super) enum Positions {
    Range(Range<u32>),
    List(Rc<[u32]>),
}

impl Positions {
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

/// The resources that one `MULTIPLY` generator makes, `scale` of them for each source in turn, or else one
/// root.
pub(super) struct Batch<'a> {
    pub(super) template: &'a Template<'a>,
    pub(super) positions: Range<u32>,
    /// The parents of the batch's resources. `None` for a root.
    pub(super) sources: Option<Positions>,
    /// How many resources each source gets as children.
    pub(super) scale: u32,
    /// The subsystem of the edges from the sources to the batch's resources.
    pub(super) edge_subsystem: &'a str,
    /// The id of the first resource.
    start: i64,
    /// The difference between one id and the next.
    stride: i64,
    /// The ids begin again at `start` after this many resources.
    period: u64,
    /// The rank of the first resource, if the batch makes nodes.
    first_rank: Option<i64>,
}

impl Batch<'_> {
    pub(super) fn id(&self, position: u32) -> i64 {
        self.start + (u64::from(position - self.positions.start) % self.period) as i64 * self.stride
    }

    /// The rank of a node, or -1 for a resource of any other type.
    pub(super) fn rank(&self, position: u32) -> i64 {
        self.first_rank.map_or(-1, |first| first + i64::from(position - self.positions.start))
    }

    pub(super) fn parent(&self, position: u32) -> Option<u32> {
        Some(self.sources.as_ref()?.get((position - self.positions.start) / self.scale))
    }

    /// Whether siblings differ only in ids that rise by one. Negative ids do not qualify, because an id of -1
    /// is left out of the name.
    pub(super) fn is_regular(&self) -> bool {
        self.stride == 1 && self.start >= 0 && self.first_rank.is_none()
    }
}

/// Everything that a recipe generates.
#[derive(Default)]
pub(super) struct Plan<'a> {
    /// In order of position.
    pub(super) batches: Vec<Batch<'a>>,
    /// The edges that associations add to each subsystem, as the positions of a parent and a child.
    pub(super) joins: BTreeMap<&'a str, Vec<(u32, u32)>>,
    /// For each subsystem, the first parent that an association gave to each resource.
    associated_parents: BTreeMap<&'a str, HashMap<u32, u32>>,
    /// The positions of the resources of each type.
    by_kind: BTreeMap<&'a str, Vec<Range<u32>>>,
    /// The position of each subsystem's root.
    roots: BTreeMap<&'a str, u32>,
    /// The `multi_scale` of each generator above the current one, with the nearest last.
    scales: Vec<u32>,
    /// How many nodes there are so far, which is the rank of the next node.
    ranks: i64,
    /// An estimate of the vertices so far, counting up to 64 leaves as one bitmap vertex.
    vertices: usize,
    /// The work counted toward [`MAX_ASSOCIATED`] so far.
    associated: usize,
}

impl<'a> Plan<'a> {
    /// Follows the generators depth first, entering each template only once. Ids and ranks depend on this
    /// order.
    pub(super) fn new(templates: &'a [Template<'a>]) -> Result<Self, ParseError> {
        let mut plan = Self::default();
        let mut seen = vec![false; templates.len()];
        // Start at the roots, so that a file may list its `<node>` elements in any order.
        for (start, root) in templates.iter().enumerate().filter(|(_, template)| template.root) {
            if std::mem::replace(&mut seen[start], true) {
                continue;
            }
            let made = plan.root(root).map_err(|why| error_at(root.element, why))?;
            let mut stack = vec![(made, root.generators.iter())];
            while let Some((sources, generators)) = stack.last_mut() {
                let Some(generator) = generators.next() else {
                    // Fluxion pops a scale even when it leaves an association, which pushed none. Do the
                    // same, to get the same ids.
                    plan.scales.pop();
                    stack.pop();
                    continue;
                };
                if !std::mem::replace(&mut seen[generator.target], true) {
                    let target = &templates[generator.target];
                    let made = plan
                        .follow(sources, generator, target)
                        .map_err(|why| error_at(generator.element, why))?;
                    stack.push((made, target.generators.iter()));
                }
            }
        }
        Ok(plan)
    }

    /// Returns the root resource of a template's subsystem, and makes it if there is none. All root templates
    /// of one subsystem stand for the same resource.
    fn root(&mut self, template: &'a Template<'a>) -> Result<Positions, String> {
        if let Some(&root) = self.roots.get(template.subsystem) {
            return Ok(Positions::Range(root..root + 1));
        }
        let made = self.add(template, None, 1, template.subsystem, (0, 1, 1))?;
        self.roots.insert(template.subsystem, made.get(0));
        Ok(made)
    }

    /// Applies one generator to its sources, and returns the resources that it made or joined.
    fn follow(
        &mut self,
        sources: &Positions,
        generator: &Generator<'a>,
        target: &'a Template<'a>,
    ) -> Result<Positions, String> {
        match generator.method {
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
                self.add(target, Some(sources.clone()), scale, generator.subsystem, ids)
            }
            Method::Associate => self.associate(sources, generator, target, |_, _| None, |_, _| None),
            Method::AssociateByPath { subsystem, source_up, target_up } => {
                let above = |levels: i64| {
                    move |plan: &Self, position| plan.ancestors(position, subsystem).nth(levels as usize)
                };
                self.associate(sources, generator, target, above(source_up), above(target_up))
            }
        }
    }

    /// Adds a batch with `scale` resources for each source, and returns them.
    fn add(
        &mut self,
        template: &'a Template<'a>,
        sources: Option<Positions>,
        scale: u32,
        edge_subsystem: &'a str,
        (start, stride, period): (i64, i64, u64),
    ) -> Result<Positions, String> {
        let first = self.batches.last().map_or(0, |batch| batch.positions.end);
        let parents = sources.as_ref().map_or(1, Positions::len);
        let count = parents.checked_mul(scale).filter(|&count| count <= MAX_RESOURCES - first);
        let positions = first..first + count.ok_or_else(too_many_resources)?;
        if !positions.is_empty() {
            let mut first_rank = None;
            if template.kind == "node" {
                first_rank = Some(self.ranks);
                self.ranks += positions.len() as i64;
            }
            let positions = positions.clone();
            let batch = Batch {
                template,
                positions,
                sources,
                scale,
                edge_subsystem,
                start,
                stride,
                period,
                first_rank,
            };
            let per_parent =
                if batch.is_regular() && template.generators.is_empty() { scale.div_ceil(64) } else { scale };
            self.vertices += (parents * per_parent) as usize;
            if self.vertices > MAX_VERTICES {
                return Err(too_many_vertices());
            }
            self.by_kind.entry(template.kind).or_default().push(batch.positions.clone());
            self.batches.push(batch);
        }
        Ok(Positions::Range(positions))
    }

    /// Makes each source a parent of every resource that has the target's type and the same key as the
    /// source. Returns the children.
    fn associate(
        &mut self,
        sources: &Positions,
        generator: &Generator<'a>,
        target: &Template<'a>,
        source_key: impl Fn(&Self, u32) -> Option<u32>,
        target_key: impl Fn(&Self, u32) -> Option<u32>,
    ) -> Result<Positions, String> {
        let ranges = self.by_kind.get(target.kind).cloned().unwrap_or_default();
        self.count_work(sources.len() as usize + ranges.iter().map(Range::len).sum::<usize>())?;
        let mut candidates = BTreeMap::<_, Vec<u32>>::new();
        for position in ranges.into_iter().flatten() {
            candidates.entry(target_key(self, position)).or_default().push(position);
        }
        let mut pairs = Vec::new();
        for source in (0..sources.len()).map(|index| sources.get(index)) {
            let children = candidates.get(&source_key(self, source)).map_or(&[][..], Vec::as_slice);
            self.count_work(children.len())?;
            pairs.extend(children.iter().map(|&child| (source, child)));
        }
        let associated_parents = self.associated_parents.entry(generator.subsystem).or_default();
        for &(parent, child) in &pairs {
            associated_parents.entry(child).or_insert(parent);
        }
        self.joins.entry(generator.subsystem).or_default().extend(&pairs);
        Ok(Positions::List(pairs.into_iter().map(|(_, child)| child).collect()))
    }

    /// Counts work toward [`MAX_ASSOCIATED`], and fails if that passes the limit.
    fn count_work(&mut self, count: usize) -> Result<(), String> {
        self.associated += count;
        if self.associated > MAX_ASSOCIATED {
            return Err(format!("a recipe's associations may involve {MAX_ASSOCIATED} resources and pairs"));
        }
        Ok(())
    }

    /// The batch that makes the resource at this position.
    pub(super) fn batch(&self, position: u32) -> &Batch<'a> {
        &self.batches[self.batches.partition_point(|batch| batch.positions.end <= position)]
    }

    /// A resource, then its ancestors in a subsystem from the nearest. Empty if the resource is not in that
    /// subsystem.
    pub(super) fn ancestors(&self, position: u32, subsystem: &str) -> impl Iterator<Item = u32> {
        let is_native = move |position| self.batch(position).template.subsystem == subsystem;
        let associated_parent =
            move |position| self.associated_parents.get(subsystem)?.get(&position).copied();
        let parent = move |&position: &u32| {
            if is_native(position) {
                self.batch(position).parent(position)
            } else {
                associated_parent(position)
            }
        };
        let first =
            Some(position).filter(|&position| is_native(position) || associated_parent(position).is_some());
        std::iter::successors(first, parent).take(MAX_DEPTH.into())
    }
}
