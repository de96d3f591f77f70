//! How people name resources: any resource by its path, and a node by its name.

use super::{Graph, ResourceUnits, Sharing, VertexId};

impl Graph {
    /// The path of a vertex, such as `/cluster0/rack0/node1`. A bitmap gives the path of its first leaf.
    pub fn path(&self, vertex: VertexId) -> String {
        self.path_at(vertex, self[vertex].offsets(self[vertex].everything()).next().unwrap_or(0))
    }

    /// The path of the resource at an offset in a vertex.
    pub(crate) fn path_at(&self, vertex: VertexId, offset: u32) -> String {
        let parent = self[vertex].parent.map(|parent| self.path(parent)).unwrap_or_default();
        format!("{parent}/{}", self.segment(vertex, offset))
    }

    /// The last segment of the path of the resource at an offset in a vertex.
    pub(super) fn segment(&self, vertex: VertexId, offset: u32) -> String {
        self[vertex].segment.as_deref().map_or_else(|| self[vertex].name_at(offset), str::to_owned)
    }

    /// The children of `parent` that one segment of a path names, each with all of its units. With no parent,
    /// the segment is compared with the root.
    pub(super) fn children_at(
        &self,
        parent: Option<VertexId>,
        segment: &str,
    ) -> impl Iterator<Item = ResourceUnits> {
        // Looking a host up by its name avoids a scan of what may be thousands of siblings.
        let named = self.hosts_named(segment);
        let is_child_host =
            named.iter().any(|&host| self[host].parent == parent && self[host].segment.is_none());
        let among = match parent {
            _ if is_child_host => named,
            Some(parent) => self.children(parent),
            None => &[VertexId::ROOT],
        };
        among
            .iter()
            .filter(move |&&id| self[id].parent == parent)
            .filter_map(move |&id| self.named_by(id, segment))
    }

    /// The resource in a vertex whose path ends in `segment`; `None` if there is none, or it was removed.
    fn named_by(&self, id: VertexId, segment: &str) -> Option<ResourceUnits> {
        let vertex = &self[id];
        let offset = match &vertex.segment {
            Some(custom) if **custom == *segment => 0,
            None if !vertex.numbered && *vertex.stem == *segment => 0,
            None if vertex.numbered => {
                let number: i64 = segment.strip_prefix(&*vertex.stem)?.parse().ok()?;
                let offset = u32::try_from(number.checked_sub(vertex.id)?).ok()?;
                // A segment such as `core03` has the right number, but is not the name.
                if vertex.name_at(offset) != segment {
                    return None;
                }
                offset
            }
            _ => return None,
        };
        let selected = match vertex.sharing {
            Sharing::Pool if offset == 0 => u64::MAX,
            Sharing::Pool => return None,
            _ => 1u64.checked_shl(offset)?,
        };
        let units = selected & vertex.everything();
        if units == 0 { None } else { Some(ResourceUnits { vertex: id, units }) }
    }

    /// Finds the first resource at a path such as `/cluster0/rack0/node1/core3`, with all of its units.
    pub(crate) fn lookup(&self, path: &str) -> Option<ResourceUnits> {
        self.lookup_all(path).first().copied()
    }

    /// Finds every resource at a path. There may be several, since ranks may share a host name.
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

    /// Checks that every node has a valid and unique name. A cluster needs that, because it finds an agent by
    /// its node's name; a graph alone does not.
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

/// Checks that a name has only ASCII letters, digits, `-`, `_` and `.`, and starts with a letter or a digit.
pub(crate) fn check_node_name(name: &str) -> Result<(), String> {
    let plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if plain && name.starts_with(|c: char| c.is_ascii_alphanumeric()) {
        Ok(())
    } else {
        Err(format!("{name:?} cannot name a node; use letters, digits, `-`, `_` and `.`"))
    }
}
