//! The stored description of a machine, and how readers assemble one.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::{HOST_KINDS, MAX_KINDS, RACK_KINDS, ResourceType, VertexId};
use crate::text::units;

/// A run counts as one.
pub(crate) const MAX_VERTICES: usize = 1 << 23;
/// For a type, a name or a unit: a short file can ask for millions of copies of each.
pub(crate) const MAX_NAME: usize = 255;

/// A machine's resources, with parents before their children. This is what the log stores.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    pub(crate) kinds: Vec<TypeInfo>,
    pub(crate) vertices: Vec<Vertex>,
    /// In a tree of another subsystem, the containment path of each vertex that has one, in order.
    pub(crate) aliases: Vec<(VertexId, String)>,
    /// Edges beyond the tree, as parent and child, in order: the child is also reached from this
    /// branch. It is never part of a longer run, and no way down loops or passes the depth limit.
    pub(crate) cross_edges: Vec<(VertexId, VertexId)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TypeInfo {
    pub(crate) name: String,
    /// What a request without a unit counts in.
    pub(crate) unit: String,
    /// How many steps of `Vertex::size` make one unit.
    pub(crate) base_units: u64,
}

impl TypeInfo {
    pub(crate) fn step_bytes(&self) -> Option<u64> {
        // Flux graphs often leave the unit off, and mean GiB.
        let assumed = matches!(&*self.name, "memory" | "ssd").then_some(units::GIB);
        Some((units::unit_bytes(&self.unit).or(assumed)? / self.base_units).max(1))
    }
}

/// One resource, or a run of sibling leaves that differ only in their ids.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vertex {
    pub kind: ResourceType,
    pub(crate) parent: Option<VertexId>,
    pub sharing: Sharing,
    /// The name, less the id if `numbered`.
    pub(super) stem: Box<str>,
    pub(super) numbered: bool,
    /// The last part of the path, where a file makes it differ from the name.
    pub(super) segment: Option<Box<str>>,
    /// The id of the first member.
    pub id: i64,
    /// The Flux broker rank; -1 for none.
    pub(crate) rank: i64,
    /// The size of each member.
    pub size: u64,
    /// The members that the file marks as down.
    pub(crate) down: u64,
    /// The share that has been removed. A vertex keeps its place, so that ids never change.
    pub(crate) gone: u64,
    pub properties: Box<[(String, String)]>,
}

/// How a vertex is shared out, and so what the `u64` of a hold on it means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Sharing {
    /// It may have children. Holding it (bit 0) keeps every other job out of its subtree.
    Branch,
    /// Up to 64 leaves, each granted whole: a bitmap.
    Bitmap(u8),
    /// A divisible leaf: a counter.
    Pool,
}

impl Vertex {
    /// The share that stands for all of it.
    pub fn everything(&self) -> u64 {
        let all = match self.sharing {
            Sharing::Branch => 1,
            Sharing::Bitmap(members) => u64::MAX >> (64 - members),
            Sharing::Pool => self.size,
        };
        all & !self.gone
    }

    /// How much a share of it is worth.
    pub fn amount(&self, share: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => share,
            _ => u64::from(share.count_ones()) * self.size,
        }
    }

    /// What is left of `share` without `other`.
    pub(crate) fn without(&self, share: u64, other: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => share.saturating_sub(other),
            _ => share & !other,
        }
    }

    /// Two shares together.
    pub(crate) fn with(&self, share: u64, other: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => share.saturating_add(other),
            _ => share | other,
        }
    }

    /// As much of a share as is worth an amount, rounded up to whole members.
    pub(crate) fn portion(&self, share: u64, amount: u64) -> u64 {
        match self.sharing {
            Sharing::Pool => share.min(amount),
            _ => {
                let count = amount.div_ceil(self.size.max(1)).min(64) as usize;
                self.members(share).take(count).fold(0, |portion, member| portion | 1 << member)
            }
        }
    }

    /// The positions of the members in a share.
    pub(crate) fn members(&self, share: u64) -> impl Iterator<Item = u32> + use<> {
        let mut rest = if self.sharing == Sharing::Pool { share.min(1) } else { share };
        std::iter::from_fn(move || {
            let member = (rest != 0).then(|| rest.trailing_zeros());
            rest &= rest.wrapping_sub(1);
            member
        })
    }

    pub(crate) fn has_property(&self, name: &str) -> bool {
        self.properties.iter().any(|(key, _)| key == name)
    }

    pub fn name(&self) -> String {
        self.member_name(0)
    }

    pub(crate) fn member_name(&self, member: u32) -> String {
        match self.name_parts(member) {
            (stem, Some(id)) => format!("{stem}{id}"),
            (stem, None) => stem.to_owned(),
        }
    }

    /// A member's name as a stem and the number that follows it, for printing without allocating.
    pub(crate) fn name_parts(&self, member: u32) -> (&str, Option<i64>) {
        (&self.stem, self.numbered.then(|| self.id.saturating_add(member.into())))
    }
}

/// One resource as a reader finds it.
#[derive(Debug, Default)]
pub(crate) struct NewVertex<'a> {
    pub(crate) kind: Cow<'a, str>,
    /// `None` for the kind followed by the id.
    pub(crate) name: Option<Cow<'a, str>>,
    pub(crate) segment: Option<Cow<'a, str>>,
    pub(crate) id: i64,
    pub(crate) rank: i64,
    pub(crate) size: u64,
    pub(crate) unit: Cow<'a, str>,
    /// For a divisible pool, how many steps of `size` make one unit.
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

    /// It is granted by the MiB, and shown in GiB.
    pub(crate) fn pool_of_bytes(kind: &'a str, bytes: u64, rank: i64) -> Self {
        let size = bytes.div_ceil(units::MIB);
        let divisible = Some(units::GIB / units::MIB);
        Self { kind: kind.into(), rank, size, unit: "GiB".into(), divisible, ..Self::default() }
    }
}

pub(crate) fn too_many_vertices() -> String {
    format!("a graph may have {MAX_VERTICES} vertices, counting a run of leaves as one")
}

/// A name as a stem, and whether the id follows it.
pub(crate) fn split_name(name: &str, id: i64) -> (&str, bool) {
    let mut stem = name;
    let mut rest = id.unsigned_abs();
    loop {
        let Some(shorter) = stem.strip_suffix(char::from(b'0' + (rest % 10) as u8)) else {
            return (name, false);
        };
        (stem, rest) = (shorter, rest / 10);
        if rest == 0 {
            let stem = if id < 0 { stem.strip_suffix('-') } else { Some(stem) };
            return stem.map_or((name, false), |stem| (stem, true));
        }
    }
}

impl Inventory {
    pub(crate) fn named(&self, name: &str) -> Option<ResourceType> {
        self.kinds.iter().position(|kind| kind.name == name).map(|position| ResourceType(position as u8))
    }

    /// Adds a resource, as one more bit of the last vertex if it continues that run.
    pub(crate) fn push(
        &mut self,
        parent: Option<VertexId>,
        draft: NewVertex<'_>,
    ) -> Result<VertexId, String> {
        let name = draft.name.as_deref().map_or((&*draft.kind, true), |name| split_name(name, draft.id));
        self.push_many(parent, &draft, name, 1, true)
    }

    /// Adds `count` resources with rising ids, named by a stem as in [`split_name`], and returns the
    /// last vertex. They continue the run before them only if they `may_join` it.
    pub(crate) fn push_many(
        &mut self,
        parent: Option<VertexId>,
        draft: &NewVertex<'_>,
        (stem, numbered): (&str, bool),
        count: u32,
        may_join: bool,
    ) -> Result<VertexId, String> {
        if [stem, &draft.kind, &draft.unit].iter().any(|text| text.len() > MAX_NAME) {
            return Err(format!("a type, a name or a unit may have {MAX_NAME} characters"));
        }
        let kind = self.intern(draft)?;
        let structural =
            parent.is_none() || HOST_KINDS.iter().chain(&RACK_KINDS).any(|name| *name == draft.kind);
        let form = match draft.divisible {
            _ if draft.has_children || structural => Sharing::Branch,
            Some(_) => Sharing::Pool,
            None => Sharing::Bitmap(1),
        };
        let plain = form == Sharing::Bitmap(1) && numbered && draft.segment.is_none();
        let mut done = 0;
        while done < count {
            let id = draft.id.saturating_add(done.into());
            if let Some(last) = self.vertices.last_mut()
                && let Sharing::Bitmap(members @ ..64) = last.sharing
                && plain
                && (may_join || done > 0)
                && (last.parent, last.kind, last.rank, last.size) == (parent, kind, draft.rank, draft.size)
                && (&*last.stem, last.numbered, &last.segment) == (stem, true, &None)
                && last.id.checked_add(members.into()) == Some(id)
                && *last.properties == *draft.properties
            {
                let more = (count - done).min(64 - u32::from(members));
                last.sharing = Sharing::Bitmap(members + more as u8);
                last.down |= if draft.down { (u64::MAX >> (64 - more)) << members } else { 0 };
                done += more;
                continue;
            }
            if self.vertices.len() == MAX_VERTICES {
                return Err(too_many_vertices());
            }
            let mut vertex = Vertex {
                kind,
                parent,
                sharing: form,
                stem: stem.into(),
                numbered,
                segment: draft.segment.as_deref().map(Into::into),
                id,
                rank: draft.rank,
                size: draft.size,
                down: 0,
                gone: 0,
                properties: draft.properties.as_slice().into(),
            };
            vertex.down = if draft.down { vertex.everything() } else { 0 };
            self.vertices.push(vertex);
            done += 1;
        }
        Ok(VertexId(self.vertices.len().saturating_sub(1) as u32))
    }

    pub(crate) fn intern(&mut self, draft: &NewVertex<'_>) -> Result<ResourceType, String> {
        if let Some(known) = self.named(&draft.kind) {
            return Ok(known);
        }
        if self.kinds.len() == MAX_KINDS {
            return Err(format!("a graph may have {MAX_KINDS} resource types; `{}` is one more", draft.kind));
        }
        let name = draft.kind.to_string();
        let unit = draft.unit.to_string();
        self.kinds.push(TypeInfo { name, unit, base_units: draft.divisible.unwrap_or(1) });
        Ok(ResourceType(self.kinds.len() as u8 - 1))
    }
}
