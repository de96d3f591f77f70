//! Resources and edges in any order, kept compactly until they can be put in tree order.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::{MAX_RESOURCES, too_many_resources};
use crate::graph::{Inventory, MAX_DEPTH, NewVertex, VertexId};

const NO_PARENT: u32 = u32::MAX;
const MAX_CROSS_EDGES: usize = 1 << 22;
/// The bytes of text in all distinct traits.
const MAX_TEXT: usize = 1 << 30;

/// All of a resource but its id and rank. Millions of resources share a handful of these.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct VertexInfo {
    pub(super) kind: String,
    /// The name, less the id if `numbered`.
    pub(super) stem: String,
    pub(super) numbered: bool,
    pub(super) segment: Option<String>,
    pub(super) size: u64,
    /// Not an empty string for none: comparing those is slow, as `memcmp` probes their dangling pointers.
    pub(super) unit: Option<String>,
    pub(super) down: bool,
    pub(super) properties: Vec<(String, String)>,
    /// Its containment path, when the tree is another subsystem's.
    pub(super) alias: Option<String>,
    /// It must be in the tree. The first such resource without a parent is the root.
    pub(super) required: bool,
}

/// Resources that were added in a row and differ only in their rising ids.
struct Span {
    first: u32,
    count: u32,
    id: i64,
    rank: i64,
    info: Rc<VertexInfo>,
}

/// Part of a span that goes into the inventory at once: sibling leaves, or any one resource.
struct Piece {
    parent: u32,
    first: u32,
    count: u32,
    span: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Role {
    has_children: bool,
    /// It is at either end of a cross edge.
    crossed: bool,
}

/// Resources are known by their positions, in the order of adding.
#[derive(Default)]
pub(super) struct GraphBuilder {
    info: HashSet<Rc<VertexInfo>>,
    text: usize,
    spans: Vec<Span>,
    parents: Vec<u32>,
    cross_edges: Vec<(u32, u32)>,
}

/// What is wrong, and with the resource at which position.
pub(super) struct GraphError(pub(super) Option<u32>, pub(super) String);

impl GraphBuilder {
    pub(super) fn len(&self) -> u32 {
        self.spans.last().map_or(0, |span| span.first + span.count)
    }

    /// Adds `count` resources with rising ids, and returns the position of the first.
    pub(super) fn add(&mut self, traits: &VertexInfo, id: i64, rank: i64, count: u32) -> Result<u32, String> {
        let first = self.len();
        if count > MAX_RESOURCES - first {
            return Err(too_many_resources());
        }
        if let Some(last) = self.spans.last_mut()
            && (last.id.checked_add(last.count.into()), last.rank) == (Some(id), rank)
            && *last.info == *traits
        {
            last.count += count;
        } else {
            let traits = self.intern(traits)?;
            self.spans.push(Span { first, count, id, rank, info: traits });
        }
        Ok(first)
    }

    fn intern(&mut self, traits: &VertexInfo) -> Result<Rc<VertexInfo>, String> {
        if let Some(known) = self.info.get(traits) {
            return Ok(known.clone());
        }
        let properties = traits.properties.iter().flat_map(|(key, value)| [key, value]);
        let texts = [&traits.kind, &traits.stem].into_iter().chain(properties);
        let texts = texts.chain(&traits.unit).chain(&traits.segment).chain(&traits.alias);
        self.text += texts.map(|text| size_of::<String>() + text.len()).sum::<usize>();
        if self.text > MAX_TEXT {
            return Err(format!("a graph's names and properties may take {} MiB", MAX_TEXT >> 20));
        }
        let traits = Rc::new(traits.clone());
        self.info.insert(traits.clone());
        Ok(traits)
    }

    /// The first edge to a child puts it in the tree; any others are cross edges.
    pub(super) fn link(&mut self, parent: u32, child: u32) -> Result<(), String> {
        if self.parents.len() <= child as usize {
            self.parents.resize(child as usize + 1, NO_PARENT);
        }
        match &mut self.parents[child as usize] {
            unset @ &mut NO_PARENT => *unset = parent,
            known if *known == parent => {}
            _ if self.cross_edges.len() < MAX_CROSS_EDGES => self.cross_edges.push((parent, child)),
            _ => return Err(format!("a graph may have {MAX_CROSS_EDGES} edges beyond its tree")),
        }
        Ok(())
    }

    pub(super) fn has_parent(&self, child: u32) -> bool {
        self.parents.get(child as usize).is_some_and(|&parent| parent != NO_PARENT)
    }

    /// Lays out the tree depth first. `subsystem` is only for messages.
    pub(super) fn inventory(mut self, subsystem: &str) -> Result<Inventory, GraphError> {
        self.parents.resize(self.len() as usize, NO_PARENT);
        let roles = self.roles();
        let pieces = self.pieces(&roles);
        let children = |parent| {
            let start = pieces.partition_point(|piece| piece.parent < parent);
            start..start + pieces[start..].partition_point(|piece| piece.parent == parent)
        };
        let required = |&piece: &usize| self.span(&pieces[piece]).info.required;
        let root = children(NO_PARENT).filter(required).min_by_key(|&piece| pieces[piece].first);

        let mut inventory = Inventory::default();
        inventory.vertices.reserve(pieces.len());
        let mut reached = vec![false; pieces.len()];
        let mut crossed = BTreeMap::new();
        let mut may_join = true;
        let mut stack: Vec<_> = root.map(|root| (root, None, 0)).into_iter().collect();
        while let Some((index, parent, depth)) = stack.pop() {
            let piece = &pieces[index];
            let role = roles[piece.first as usize];
            let alias = &self.span(piece).info.alias;
            if depth == MAX_DEPTH {
                return Err(self.flaw(piece, &format!("is more than {MAX_DEPTH} levels deep")));
            }
            let alone = role.crossed || alias.is_some();
            let vertex = self.push(&mut inventory, parent, piece, role, may_join && !alone)?;
            (reached[index], may_join) = (true, !alone);
            inventory.aliases.extend(alias.clone().map(|alias| (vertex, alias)));
            crossed.extend(role.crossed.then_some((piece.first, vertex)));
            if role.has_children {
                stack.extend(children(piece.first).rev().map(|child| (child, Some(vertex), depth + 1)));
            }
        }
        let lost = (0..pieces.len()).filter(|piece| !reached[*piece] && required(piece));
        match (root, lost.map(|piece| &pieces[piece]).min_by_key(|piece| piece.first)) {
            (None, None) => {
                return Err(GraphError(None, format!("the graph has no `{subsystem}` subsystem")));
            }
            (None, Some(piece)) => {
                return Err(self.flaw(piece, "has no root above it: the edges form a loop"));
            }
            (_, Some(piece)) => {
                return Err(self.flaw(piece, "cannot be reached: no edges lead to it from the root"));
            }
            (_, None) => {}
        }
        let ends = |(parent, child): &(u32, u32)| Some((*crossed.get(parent)?, *crossed.get(child)?));
        inventory.cross_edges = self.cross_edges.iter().filter_map(ends).collect();
        inventory.cross_edges.sort_unstable();
        inventory.cross_edges.dedup();
        check_cross_edges(&inventory).map_err(|vertex| {
            let position =
                crossed.iter().find_map(|(position, found)| (*found == vertex).then_some(*position));
            let name = inventory.vertices[vertex.index()].name();
            GraphError(position, format!("the edges to {name} form a loop, or more than {MAX_DEPTH} levels"))
        })?;
        inventory.vertices.shrink_to_fit();
        Ok(inventory)
    }

    fn roles(&self) -> Vec<Role> {
        let mut roles = vec![Role::default(); self.parents.len()];
        for &parent in self.parents.iter().filter(|&&parent| parent != NO_PARENT) {
            roles[parent as usize].has_children = true;
        }
        for &(parent, child) in &self.cross_edges {
            roles[parent as usize] = Role { has_children: true, crossed: true };
            roles[child as usize].crossed = true;
        }
        roles
    }

    /// Sorted by parent, and then by type so that leaves form runs however a file interleaves them.
    fn pieces(&self, roles: &[Role]) -> Vec<Piece> {
        let mut pieces = Vec::<Piece>::with_capacity(self.spans.len());
        for (span, Span { first, count, info: traits, .. }) in (0..).zip(&self.spans) {
            let mut open = false;
            for position in *first..first + count {
                let parent = self.parents[position as usize];
                let plain = roles[position as usize] == Role::default() && traits.alias.is_none();
                match pieces.last_mut() {
                    Some(last) if open && plain && last.parent == parent => last.count += 1,
                    _ => pieces.push(Piece { parent, first: position, count: 1, span }),
                }
                // Each resource that could be the root needs a piece of its own.
                open = plain && (parent != NO_PARENT || !traits.required);
            }
        }
        let kind = |piece: &Piece| (&self.span(piece).info.kind, piece.first);
        pieces.sort_by(|a, b| a.parent.cmp(&b.parent).then_with(|| kind(a).cmp(&kind(b))));
        pieces
    }

    fn span(&self, piece: &Piece) -> &Span {
        &self.spans[piece.span as usize]
    }

    fn id(&self, piece: &Piece) -> i64 {
        let span = self.span(piece);
        span.id.saturating_add((piece.first - span.first).into())
    }

    fn push(
        &self,
        inventory: &mut Inventory,
        parent: Option<VertexId>,
        piece: &Piece,
        role: Role,
        may_join: bool,
    ) -> Result<VertexId, GraphError> {
        let Span { rank, info: traits, .. } = self.span(piece);
        let draft = NewVertex {
            kind: (&traits.kind).into(),
            segment: traits.segment.as_ref().map(Into::into),
            id: self.id(piece),
            rank: *rank,
            size: traits.size,
            unit: traits.unit.as_deref().unwrap_or_default().into(),
            has_children: role.has_children,
            down: traits.down,
            properties: traits.properties.clone(),
            ..NewVertex::default()
        };
        let pushed =
            inventory.push_many(parent, &draft, (&traits.stem, traits.numbered), piece.count, may_join);
        pushed.map_err(|why| GraphError(Some(piece.first), why))
    }

    fn flaw(&self, piece: &Piece, problem: &str) -> GraphError {
        let traits = &self.span(piece).info;
        let number = if traits.numbered { self.id(piece).to_string() } else { String::new() };
        GraphError(Some(piece.first), format!("{}{number} {problem}", traits.stem))
    }
}

/// Finds a child of a cross edge that is, or is above, a vertex too far down. Any loop leads to one.
fn check_cross_edges(inventory: &Inventory) -> Result<(), VertexId> {
    let mut depths = vec![(0, VertexId::ROOT); inventory.vertices.len()];
    let mut changed = !inventory.cross_edges.is_empty();
    while std::mem::take(&mut changed) {
        let tree =
            (0..).zip(&inventory.vertices).filter_map(|(id, vertex)| Some((vertex.parent?, VertexId(id))));
        let cross = inventory.cross_edges.iter().map(|&edge| (edge, true));
        for ((parent, child), crosses) in tree.map(|edge| (edge, false)).chain(cross) {
            let (depth, blamed) = depths[parent.index()];
            if depth >= depths[child.index()].0 {
                let blamed = if crosses { child } else { blamed };
                if depth + 1 == MAX_DEPTH {
                    return Err(blamed);
                }
                (depths[child.index()], changed) = ((depth + 1, blamed), true);
            }
        }
    }
    Ok(())
}
