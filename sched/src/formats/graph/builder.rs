//! Builds an [`Inventory`] from resources and edges that arrive in any order. The JGF, GRUG and hwloc readers
//! use it. Resources are stored compactly until all edges are known, because a graph may have millions.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use super::{MAX_RESOURCES, too_many_resources};
use crate::graph::{Inventory, MAX_DEPTH, NewVertex, VertexId};

const NO_PARENT: u32 = u32::MAX;
/// The most cross edges. A cross edge gives a resource a second parent, beside its parent in the tree.
const MAX_CROSS_EDGES: usize = 1 << 22;
/// The most bytes of text that all distinct [`VertexInfo`] values may have together.
const MAX_TEXT_BYTES: usize = 1 << 30;

/// Everything about a resource except its id and its rank. Millions of resources share a handful of these
/// values.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct VertexInfo {
    /// The resource's type, such as `core`.
    pub(super) kind: String,
    /// The resource's name, without the id at its end if `numbered`.
    pub(super) stem: String,
    /// Whether the name is `stem` followed by the id.
    pub(super) numbered: bool,
    /// The last segment of the resource's path, if that differs from its name.
    pub(super) segment: Option<String>,
    pub(super) size: u64,
    /// `None` if there is no unit. An empty string would be slower to compare, because `memcmp` probes its
    /// dangling pointer.
    pub(super) unit: Option<String>,
    pub(super) down: bool,
    pub(super) properties: Vec<(String, String)>,
    /// The resource's containment path, if the tree being built is that of another subsystem.
    pub(super) alias: Option<String>,
    /// Whether it is an error if the tree does not reach this resource. The first required resource that has
    /// no parent becomes the root.
    pub(super) required: bool,
}

/// Resources that were added one after another, and differ only in ids that rise by one.
struct Span {
    /// The position of the first resource.
    first: u32,
    count: u32,
    /// The id of the first resource.
    id: i64,
    rank: i64,
    info: Rc<VertexInfo>,
}

/// A part of a [`Span`] that is added to the inventory in one call: either sibling leaves, or a single
/// resource.
struct Piece {
    /// The position of the parent, or [`NO_PARENT`].
    parent: u32,
    /// The position of the first resource.
    first: u32,
    count: u32,
    /// The index of the span in [`GraphBuilder::spans`].
    span: u32,
}

/// What the edges say about one resource.
#[derive(Clone, Copy, Default, PartialEq)]
struct Role {
    has_children: bool,
    /// Whether the resource is at either end of a cross edge.
    crossed: bool,
}

/// Collects resources and edges. A resource is identified by its position: the number of resources added
/// before it.
#[derive(Default)]
pub(super) struct GraphBuilder {
    /// Each distinct `VertexInfo`, stored once.
    info: HashSet<Rc<VertexInfo>>,
    /// The bytes of text in `info`, counted toward [`MAX_TEXT_BYTES`].
    text_bytes: usize,
    spans: Vec<Span>,
    /// The position of each resource's parent in the tree, or [`NO_PARENT`].
    parents: Vec<u32>,
    /// Edges beyond the tree, as the positions of a parent and a child.
    cross_edges: Vec<(u32, u32)>,
}

/// An error message, after the position of the resource at fault if there is one. The reader turns that
/// position into a line and a column.
pub(super) struct GraphError(pub(super) Option<u32>, pub(super) String);

impl GraphBuilder {
    /// How many resources have been added.
    pub(super) fn len(&self) -> u32 {
        self.spans.last().map_or(0, |span| span.first + span.count)
    }

    /// Adds `count` resources whose ids rise by one from `id`, and returns the position of the first.
    pub(super) fn add(&mut self, info: &VertexInfo, id: i64, rank: i64, count: u32) -> Result<u32, String> {
        let first = self.len();
        if count > MAX_RESOURCES - first {
            return Err(too_many_resources());
        }
        if let Some(last) = self.spans.last_mut()
            && last.id.checked_add(last.count.into()) == Some(id)
            && last.rank == rank
            && *last.info == *info
        {
            last.count += count;
        } else {
            let info = self.intern(info)?;
            self.spans.push(Span { first, count, id, rank, info });
        }
        Ok(first)
    }

    /// Returns the shared copy of `info`, and makes one if there is none.
    fn intern(&mut self, info: &VertexInfo) -> Result<Rc<VertexInfo>, String> {
        if let Some(known) = self.info.get(info) {
            return Ok(known.clone());
        }
        let properties = info.properties.iter().flat_map(|(key, value)| [key, value]);
        let texts = [&info.kind, &info.stem].into_iter().chain(properties);
        let texts = texts.chain(&info.unit).chain(&info.segment).chain(&info.alias);
        self.text_bytes += texts.map(|text| size_of::<String>() + text.len()).sum::<usize>();
        if self.text_bytes > MAX_TEXT_BYTES {
            return Err(format!("a graph's names and properties may take {} MiB", MAX_TEXT_BYTES >> 20));
        }
        let info = Rc::new(info.clone());
        self.info.insert(info.clone());
        Ok(info)
    }

    /// Adds an edge between two positions. The first edge to a child puts it in the tree, and edges to it
    /// from other parents are cross edges.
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

    /// Builds the inventory, in depth-first order from the root. Resources that the root does not reach are
    /// left out, or are an error if they are `required`. `subsystem` is used only in error messages.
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
        // The vertex of each resource that is at an end of a cross edge, by position.
        let mut crossed = BTreeMap::new();
        let mut may_join = true;
        let mut stack = Vec::new();
        if let Some(root) = root {
            stack.push((root, None, 0));
        }
        while let Some((index, parent, depth)) = stack.pop() {
            let piece = &pieces[index];
            let role = roles[piece.first as usize];
            let alias = &self.span(piece).info.alias;
            if depth == MAX_DEPTH {
                return Err(self.error_about(piece, &format!("is more than {MAX_DEPTH} levels deep")));
            }
            // A leaf with a cross edge or an alias needs a vertex to itself, so it may not share a bitmap
            // with the leaves before or after it.
            let alone = role.crossed || alias.is_some();
            let vertex = self.push(&mut inventory, parent, piece, role, may_join && !alone)?;
            reached[index] = true;
            may_join = !alone;
            if let Some(alias) = alias {
                inventory.aliases.push((vertex, alias.clone()));
            }
            if role.crossed {
                crossed.insert(piece.first, vertex);
            }
            if role.has_children {
                stack.extend(children(piece.first).rev().map(|child| (child, Some(vertex), depth + 1)));
            }
        }
        let unreached = (0..pieces.len()).filter(|piece| !reached[*piece] && required(piece));
        match (root, unreached.map(|piece| &pieces[piece]).min_by_key(|piece| piece.first)) {
            (None, None) => {
                return Err(GraphError(None, format!("the graph has no `{subsystem}` subsystem")));
            }
            (None, Some(piece)) => {
                return Err(self.error_about(piece, "has no root above it: the edges form a loop"));
            }
            (_, Some(piece)) => {
                return Err(self.error_about(piece, "cannot be reached: no edges lead to it from the root"));
            }
            (_, None) => {}
        }
        let ends = |(parent, child): &(u32, u32)| Some((*crossed.get(parent)?, *crossed.get(child)?));
        inventory.cross_edges = self.cross_edges.iter().filter_map(ends).collect();
        inventory.cross_edges.sort_unstable();
        inventory.cross_edges.dedup();
        check_cross_edges(&inventory).map_err(|vertex| {
            let position = crossed.iter().find(|(_, found)| **found == vertex).map(|(position, _)| *position);
            let name = inventory.vertices[vertex.index()].name();
            GraphError(position, format!("the edges to {name} form a loop, or more than {MAX_DEPTH} levels"))
        })?;
        inventory.vertices.shrink_to_fit();
        Ok(inventory)
    }

    /// The role of each resource, by position.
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

    /// Splits the spans into pieces. They are sorted by parent and then by type, so that leaves of one type
    /// can share a bitmap vertex however the file interleaves them.
    fn pieces(&self, roles: &[Role]) -> Vec<Piece> {
        let mut pieces = Vec::<Piece>::with_capacity(self.spans.len());
        for (span, Span { first, count, info, .. }) in (0..).zip(&self.spans) {
            let mut may_extend = false;
            for position in *first..first + count {
                let parent = self.parents[position as usize];
                let plain = roles[position as usize] == Role::default() && info.alias.is_none();
                match pieces.last_mut() {
                    Some(last) if may_extend && plain && last.parent == parent => last.count += 1,
                    _ => pieces.push(Piece { parent, first: position, count: 1, span }),
                }
                // A resource that could be the root must be alone in its piece.
                may_extend = plain && (parent != NO_PARENT || !info.required);
            }
        }
        let kind = |piece: &Piece| (&self.span(piece).info.kind, piece.first);
        pieces.sort_by(|a, b| a.parent.cmp(&b.parent).then_with(|| kind(a).cmp(&kind(b))));
        pieces
    }

    fn span(&self, piece: &Piece) -> &Span {
        &self.spans[piece.span as usize]
    }

    /// The id of the first resource of a piece.
    fn id(&self, piece: &Piece) -> i64 {
        let span = self.span(piece);
        span.id.saturating_add((piece.first - span.first).into())
    }

    /// Adds a piece to the inventory, and returns its last vertex. With `may_join`, its leaves may go into
    /// the bitmap of the vertex before them.
    fn push(
        &self,
        inventory: &mut Inventory,
        parent: Option<VertexId>,
        piece: &Piece,
        role: Role,
        may_join: bool,
    ) -> Result<VertexId, GraphError> {
        let Span { rank, info, .. } = self.span(piece);
        let vertex = NewVertex {
            kind: (&info.kind).into(),
            segment: info.segment.as_ref().map(Into::into),
            id: self.id(piece),
            rank: *rank,
            size: info.size,
            unit: info.unit.as_deref().unwrap_or_default().into(),
            has_children: role.has_children,
            down: info.down,
            properties: info.properties.clone(),
            ..NewVertex::default()
        };
        let pushed = inventory.push_many(parent, &vertex, (&info.stem, info.numbered), piece.count, may_join);
        pushed.map_err(|why| GraphError(Some(piece.first), why))
    }

    /// An error whose message is the name of a piece's first resource, followed by `problem`.
    fn error_about(&self, piece: &Piece, problem: &str) -> GraphError {
        let info = &self.span(piece).info;
        let number = if info.numbered { self.id(piece).to_string() } else { String::new() };
        GraphError(Some(piece.first), format!("{}{number} {problem}", info.stem))
    }
}

/// Checks that no path from the root, through tree edges and cross edges, passes the depth limit. A loop
/// always passes it. The error is the child of the last cross edge on such a path.
fn check_cross_edges(inventory: &Inventory) -> Result<(), VertexId> {
    // For each vertex, the length of the longest path to it so far, and the child of that path's last cross
    // edge.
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
                depths[child.index()] = (depth + 1, blamed);
                changed = true;
            }
        }
    }
    Ok(())
}
