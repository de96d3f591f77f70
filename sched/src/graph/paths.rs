//! How people name resources: by path, and nodes by name.

use super::{Graph, ResourceUnits, Sharing, VertexId};

impl Graph {
    pub fn path(&self, vertex: VertexId) -> String {
        self.member_path(vertex, self[vertex].members(self[vertex].everything()).next().unwrap_or(0))
    }

    pub(crate) fn member_path(&self, vertex: VertexId, member: u32) -> String {
        let parent = self[vertex].parent.map(|parent| self.path(parent)).unwrap_or_default();
        format!("{parent}/{}", self.segment(vertex, member))
    }

    pub(super) fn segment(&self, vertex: VertexId, member: u32) -> String {
        self[vertex].segment.as_deref().map_or_else(|| self[vertex].member_name(member), str::to_owned)
    }

    /// All of each child, or else of the root, that this part of a path names.
    pub(super) fn children_at(
        &self,
        parent: Option<VertexId>,
        segment: &str,
    ) -> impl Iterator<Item = ResourceUnits> {
        // Looking a node up by name spares a scan of what may be thousands of siblings.
        let named = self.hosts_named(segment);
        let among = parent.map_or(&[VertexId::ROOT][..], |parent| self.children(parent));
        let among = if named.iter().any(|&host| self[host].parent == parent && self[host].segment.is_none()) {
            named
        } else {
            among
        };
        among.iter().filter(move |&&id| self[id].parent == parent).filter_map(move |&id| {
            let vertex = &self[id];
            let member = match &vertex.segment {
                Some(own) => (**own == *segment).then_some(0)?,
                None if !vertex.numbered => (*vertex.stem == *segment).then_some(0)?,
                None => {
                    let number: i64 = segment.strip_prefix(&*vertex.stem)?.parse().ok()?;
                    u32::try_from(number.checked_sub(vertex.id)?)
                        .ok()
                        .filter(|&member| vertex.member_name(member) == segment)?
                }
            };
            let share = if vertex.sharing == Sharing::Pool && member == 0 {
                u64::MAX
            } else {
                1u64.checked_shl(member)?
            };
            Some(ResourceUnits { vertex: id, units: share & vertex.everything() })
                .filter(|units| units.units != 0 && (member == 0 || vertex.sharing != Sharing::Pool))
        })
    }

    /// All of the resource at a path such as `/cluster0/rack0/node1/core3`.
    pub(crate) fn lookup(&self, path: &str) -> Option<ResourceUnits> {
        self.lookup_all(path).first().copied()
    }

    /// Several ranks may share a host name, and so a path.
    pub(crate) fn lookup_all(&self, path: &str) -> Vec<ResourceUnits> {
        let Some(mut segments) = path.strip_prefix('/').map(|rest| rest.trim_end_matches('/').split('/'))
        else {
            return Vec::new();
        };
        let root = self.children_at(None, segments.next().unwrap_or_default()).collect();
        segments.fold(root, |found: Vec<ResourceUnits>, segment| {
            found.iter().flat_map(|above| self.children_at(Some(above.vertex), segment)).collect()
        })
    }

    /// Checks what a cluster needs beyond a valid graph: an agent is found by its node's name.
    pub fn check_node_names(&self) -> Result<(), String> {
        for node in self.nodes() {
            let name = self[node].name();
            check_node_name(&name)?;
            if let Some(first) = self.node(&name).filter(|&first| first != node) {
                let first = self.path(first);
                let second = self.path(node);
                return Err(format!("{first} and {second} have the same name; give every node its own"));
            }
        }
        Ok(())
    }
}

pub(crate) fn check_node_name(name: &str) -> Result<(), String> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        Ok(())
    } else {
        Err(format!("{name:?} cannot name a node; use letters, digits, `-`, `_` and `.`"))
    }
}
