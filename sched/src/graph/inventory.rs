//! The stored description of a machine's resources, and the methods that the file readers build one with.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{HOST_TYPES, MAX_TYPES, RACK_TYPES, ResourceType, VertexId};
use crate::text::units;

/// The limit on vertices in a graph. A bitmap of up to 64 leaves counts as one vertex.
pub(crate) const MAX_VERTICES: usize = 1 << 23;
/// The limit on the length of a type, a name or a unit, in bytes. It bounds memory use, since a short file
/// can ask for millions of copies of each.
pub(crate) const MAX_NAME: usize = 255;

/// A machine's resources, without the indexes that a `Graph` adds. This is what the Raft log stores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// The table of resource types, which a [`ResourceType`] indexes.
    pub(crate) types: Vec<TypeInfo>,
    /// The vertices, which a [`VertexId`] indexes. Parents come before their children.
    pub(crate) vertices: Vec<Vertex>,
    /// If this is the tree of a Flux subsystem other than containment: the containment path of each vertex
    /// that has one, sorted by vertex.
    pub(crate) aliases: Vec<(VertexId, String)>,
    /// The edges beyond the tree, as sorted pairs of parent and child. Each makes a branch the second parent
    /// of the child. The child is never one leaf of a larger bitmap, and no path down the graph loops or
    /// exceeds the depth limit.
    pub(crate) cross_edges: Vec<(VertexId, VertexId)>,
}

/// The name and the unit of one resource type.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TypeInfo {
    pub(crate) name: String,
    /// The unit that a request counts in if it names none, such as `GiB`. It is empty for a plain count.
    pub(crate) unit: String,
    /// How many base units make one `unit`. `Vertex::size` is in base units.
    pub(crate) base_units: u64,
}

impl TypeInfo {
    /// The bytes in one base unit; `None` if the type is not measured in bytes.
    pub(crate) fn base_unit_bytes(&self) -> Option<u64> {
        // Flux graphs often give memory and SSDs no unit, and mean GiB.
        let assumed = if matches!(&*self.name, "memory" | "ssd") { Some(units::GIB) } else { None };
        Some((units::unit_bytes(&self.unit).or(assumed)? / self.base_units).max(1))
    }
}

/// One resource, or a bitmap of up to 64 sibling leaves that differ only in their consecutive ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vertex {
    pub kind: ResourceType,
    pub(crate) parent: Option<VertexId>,
    pub sharing: Sharing,
    /// The name, without the id at its end if the vertex is `numbered`.
    pub(super) stem: Box<str>,
    /// Whether the name is the stem followed by the id, as `core3` is.
    pub(super) numbered: bool,
    /// The last segment of the path, if the graph file makes it differ from the name.
    pub(super) segment: Option<Box<str>>,
    /// The resource's id. In a bitmap, it is the id of the first leaf.
    pub id: i64,
    /// The Flux broker rank, or -1 if the vertex has none.
    pub(crate) rank: i64,
    /// The size of the resource, or of each leaf of a bitmap, in base units.
    pub size: u64,
    /// The units that the graph file marks as down.
    pub(crate) down: u64,
    /// The units that have been removed. A removed vertex stays in the inventory, so that vertex ids never
    /// change.
    pub(crate) gone: u64,
    pub properties: Box<[(String, String)]>,
}

/// How a vertex is divided among jobs, and so what a `u64` of its units means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// A vertex that may have children. A job that has its one unit (bit 0) keeps every other job out of its
    /// subtree.
    Branch,
    /// This many leaves, from 1 to 64, each granted whole. Units are a bitmap with one bit for each leaf.
    Bitmap(u8),
    /// A divisible leaf, such as memory. Units are an amount of it.
    Pool,
}

impl Vertex {
    /// The units that cover the whole vertex, apart from what has been removed. Zero if all of it is removed.
    pub fn everything(&self) -> u64 {
        let all = match self.sharing {
            Sharing::Branch => 1,
            Sharing::Bitmap(leaves) => u64::MAX >> (64 - leaves),
            Sharing::Pool => self.size,
        };
        all & !self.gone
    }

    /// The amount, in base units, that some of this vertex's units add up to.
    pub fn amount(&self, units: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => units,
            _ => u64::from(units.count_ones()) * self.size,
        }
    }

    /// What is left of `units` after taking `other` away.
    pub(crate) fn without(&self, units: u64, other: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => units.saturating_sub(other),
            _ => units & !other,
        }
    }

    /// The union of two sets of this vertex's units, or for a pool their sum.
    pub(crate) fn with(&self, units: u64, other: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => units.saturating_add(other),
            _ => units | other,
        }
    }

    /// The part of `units` that adds up to `amount`, rounded up to whole leaves. It is all of `units` if they
    /// add up to less.
    pub(crate) fn portion(&self, units: u64, amount: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => units.min(amount),
            _ => {
                let count = amount.div_ceil(self.size.max(1)).min(64) as usize;
                self.offsets(units).take(count).fold(0, |portion, offset| portion | 1 << offset)
            }
        }
    }

    /// The offset of each resource that `units` selects, in rising order. A pool has the single offset 0.
    pub(crate) fn offsets(&self, units: u64) -> impl Iterator<Item = u32> + use<> {
        let mut rest = if self.sharing == Sharing::Pool { units.min(1) } else { units };
        std::iter::from_fn(move || {
            let offset = (rest != 0).then(|| rest.trailing_zeros());
            rest &= rest.wrapping_sub(1);
            offset
        })
    }

    pub(crate) fn has_property(&self, name: &str) -> bool {
        self.properties.iter().any(|(key, _)| key == name)
    }

    pub fn name(&self) -> String {
        self.name_at(0)
    }

    /// The name of the resource at an offset in this vertex, such as `core3`.
    pub(crate) fn name_at(&self, offset: u32) -> String {
        match self.name_parts(offset) {
            (stem, Some(id)) => [stem, itoa::Buffer::new().format(id)].concat(),
            (stem, None) => stem.to_owned(),
        }
    }

    /// The name of the resource at an offset, as a stem and any number that follows it, for printing without
    /// allocating.
    pub(crate) fn name_parts(&self, offset: u32) -> (&str, Option<i64>) {
        (&self.stem, self.numbered.then(|| self.id.saturating_add(offset.into())))
    }
}

/// One resource as a file reader describes it, before it is added to an [`Inventory`].
#[derive(Debug, Default)]
pub(crate) struct NewVertex<'a> {
    /// The name of the resource type.
    pub(crate) kind: Cow<'a, str>,
    /// The resource's name. `None` names it by its type followed by its id, as in `core3`.
    pub(crate) name: Option<Cow<'a, str>>,
    /// The last segment of the path, if it differs from the name.
    pub(crate) segment: Option<Cow<'a, str>>,
    pub(crate) id: i64,
    pub(crate) rank: i64,
    pub(crate) size: u64,
    pub(crate) unit: Cow<'a, str>,
    /// For a divisible pool, how many base units make one `unit`. `None` for a resource that is granted
    /// whole.
    pub(crate) divisible: Option<u64>,
    pub(crate) has_children: bool,
    pub(crate) down: bool,
    pub(crate) properties: Vec<(String, String)>,
}

impl<'a> NewVertex<'a> {
    pub(crate) fn branch(kind: &'a str, name: impl Into<Cow<'a, str>>, id: i64) -> Self {
        let kind = kind.into();
        let name = Some(name.into());
        Self { kind, name, id, rank: -1, size: 1, has_children: true, ..Self::default() }
    }

    /// A pool that is granted by the MiB and shown in GiB.
    pub(crate) fn pool_of_bytes(kind: &'a str, bytes: u64, rank: i64) -> Self {
        let size = bytes.div_ceil(units::MIB);
        let divisible = Some(units::GIB / units::MIB);
        Self { kind: kind.into(), rank, size, unit: "GiB".into(), divisible, ..Self::default() }
    }
}

/// The error message for a graph that exceeds [`MAX_VERTICES`].
pub(crate) fn too_many_vertices() -> String {
    format!("a graph may have {MAX_VERTICES} vertices, counting a run of leaves as one")
}

/// Splits the id off the end of a name. Returns the stem, and whether the name ended in the id: `core3` with
/// the id 3 gives `("core", true)`.
pub(crate) fn split_name(name: &str, id: i64) -> (&str, bool) {
    let mut stem = name;
    let mut rest = id.unsigned_abs();
    loop {
        let Some(shorter) = stem.strip_suffix(char::from(b'0' + (rest % 10) as u8)) else {
            return (name, false);
        };
        stem = shorter;
        rest /= 10;
        if rest == 0 {
            let stem = if id < 0 { stem.strip_suffix('-') } else { Some(stem) };
            return stem.map_or((name, false), |stem| (stem, true));
        }
    }
}

impl Inventory {
    /// Looks a resource type up by its name.
    pub(crate) fn named(&self, name: &str) -> Option<ResourceType> {
        self.types.iter().position(|kind| kind.name == name).map(|position| ResourceType(position as u8))
    }

    /// Adds one resource, and returns its vertex. A leaf that continues the bitmap of the last vertex becomes
    /// one more bit of that vertex.
    pub(crate) fn push(
        &mut self,
        parent: Option<VertexId>,
        new_vertex: NewVertex<'_>,
    ) -> Result<VertexId, String> {
        let name = new_vertex
            .name
            .as_deref()
            .map_or((&*new_vertex.kind, true), |name| split_name(name, new_vertex.id));
        self.push_many(parent, &new_vertex, name, 1, true)
    }

    /// Adds `count` resources with consecutive ids, named by a stem as in [`split_name`], and returns the
    /// last vertex. The first resource may extend the bitmap of the vertex before it only if `may_join` is
    /// set.
    pub(crate) fn push_many(
        &mut self,
        parent: Option<VertexId>,
        new_vertex: &NewVertex<'_>,
        (stem, numbered): (&str, bool),
        count: u32,
        may_join: bool,
    ) -> Result<VertexId, String> {
        if [stem, &new_vertex.kind, &new_vertex.unit].iter().any(|text| text.len() > MAX_NAME) {
            return Err(format!("a type, a name or a unit may have {MAX_NAME} characters"));
        }
        let kind = self.intern(new_vertex)?;
        let structural =
            parent.is_none() || HOST_TYPES.iter().chain(&RACK_TYPES).any(|name| *name == new_vertex.kind);
        let sharing = match new_vertex.divisible {
            _ if new_vertex.has_children || structural => Sharing::Branch,
            Some(_) => Sharing::Pool,
            None => Sharing::Bitmap(1),
        };
        let plain = sharing == Sharing::Bitmap(1) && numbered && new_vertex.segment.is_none();
        let mut done = 0;
        while done < count {
            let id = new_vertex.id.saturating_add(done.into());
            if let Some(last) = self.vertices.last_mut()
                && let Sharing::Bitmap(leaves @ ..64) = last.sharing
                && plain
                && (may_join || done > 0)
                && (last.parent, last.kind, last.rank, last.size)
                    == (parent, kind, new_vertex.rank, new_vertex.size)
                && (&*last.stem, last.numbered, &last.segment) == (stem, true, &None)
                && last.id.checked_add(leaves.into()) == Some(id)
                && *last.properties == *new_vertex.properties
            {
                let more = (count - done).min(64 - u32::from(leaves));
                last.sharing = Sharing::Bitmap(leaves + more as u8);
                if new_vertex.down {
                    last.down |= (u64::MAX >> (64 - more)) << leaves;
                }
                done += more;
                continue;
            }
            if self.vertices.len() == MAX_VERTICES {
                return Err(too_many_vertices());
            }
            let mut vertex = Vertex {
                kind,
                parent,
                sharing,
                stem: stem.into(),
                numbered,
                segment: new_vertex.segment.as_deref().map(Into::into),
                id,
                rank: new_vertex.rank,
                size: new_vertex.size,
                down: 0,
                gone: 0,
                properties: new_vertex.properties.as_slice().into(),
            };
            vertex.down = if new_vertex.down { vertex.everything() } else { 0 };
            self.vertices.push(vertex);
            done += 1;
        }
        Ok(VertexId(self.vertices.len().saturating_sub(1) as u32))
    }

    /// Looks up the resource type of a new vertex, and adds it to the table if it is new.
    pub(crate) fn intern(&mut self, new_vertex: &NewVertex<'_>) -> Result<ResourceType, String> {
        if let Some(known) = self.named(&new_vertex.kind) {
            return Ok(known);
        }
        if self.types.len() == MAX_TYPES {
            return Err(format!(
                "a graph may have {MAX_TYPES} resource types; `{}` is one more",
                new_vertex.kind
            ));
        }
        let name = new_vertex.kind.to_string();
        let unit = new_vertex.unit.to_string();
        self.types.push(TypeInfo { name, unit, base_units: new_vertex.divisible.unwrap_or(1) });
        Ok(ResourceType(self.types.len() as u8 - 1))
    }
}
