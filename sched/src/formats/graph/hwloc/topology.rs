//! Loads the objects of an hwloc file, and arranges and numbers them as the hwloc 2 library would. Fluxion
//! reads the file through that library, so this gives resources the same ids as in Fluxion.

use roxmltree::Node;

use super::bitmap::{Bitmap, bitmap};
use crate::formats::graph::xml_elements::{elements, error_at, required};
use crate::formats::graph::{hint, whole_number};
use crate::text::ParseError;

const MAX_LEVELS: usize = 64;

/// The type of an hwloc object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    Machine,
    Package,
    Die,
    /// An hwloc group, with its `kind` and `subkind`. Groups that differ in either belong to different
    /// levels.
    Group(i64, i64),
    Cache {
        level: i64,
        instruction: bool,
    },
    Core,
    /// A processing unit: one hardware thread.
    Pu,
    Numa,
    MemoryCache,
    /// A device that the operating system names, such as a disk or a GPU.
    Device,
    /// A bridge, a PCI device or a `Misc` annotation.
    Other,
}

impl Type {
    /// The group that replaces a version 1 NUMA node that has processors inside it.
    const NUMA_GROUP: Self = Self::Group(1001, 0);

    /// The sort key among siblings: 0 for objects with processors, 1 for memory, and 2 for devices.
    fn order(self) -> u8 {
        match self {
            Self::Numa | Self::MemoryCache => 1,
            Self::Device | Self::Other => 2,
            _ => 0,
        }
    }

    fn contains_processors(self) -> bool {
        self.order() == 0
    }

    /// When two adjacent levels have the same structure, the level with the lower priority is dropped. `None`
    /// means that a level of this type is never dropped.
    fn merge_priority(self) -> Option<u8> {
        match self {
            Self::Group(..) => Some(0),
            Self::Cache { instruction, .. } => Some(2 - u8::from(instruction)),
            _ => None,
        }
    }
}

/// The kinds of device, among the values of `osdev_type`, that affect the graph.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    Disk,
    Display,
    Coprocessor,
    Dma,
}

impl Device {
    /// Each kind with its `osdev_type` number in versions 1 and 2, and its bit in version 3. A device with
    /// several bits set gets the first kind here that matches.
    const CODES: [(Self, i64, i64); 4] =
        [(Self::Coprocessor, 5, 8), (Self::Display, 1, 4), (Self::Disk, 0, 1), (Self::Dma, 4, 64)];
}

/// One object of the topology.
pub(super) struct Object<'a> {
    pub(super) element: Node<'a, 'a>,
    pub(super) kind: Type,
    /// hwloc's logical index: the object's position among the objects of its level.
    pub(super) index: i64,
    /// Indexes into [`Topology::objects`].
    pub(super) children: Vec<usize>,
}

/// The tree of objects of one hwloc file.
pub(super) struct Topology<'a> {
    /// The root is first. Objects that were merged into their parents stay in the list, but are nobody's
    /// children.
    pub(super) objects: Vec<Object<'a>>,
    /// The major version of the XML format.
    version: u8,
    /// The processors that may be used. `None` allows all of them.
    allowed_cpus: Option<Bitmap>,
    /// The NUMA nodes that may be used. `None` allows all of them.
    allowed_memory: Option<Bitmap>,
}

impl<'a> Topology<'a> {
    pub(super) fn read(topology: Node<'a, 'a>) -> Result<Self, ParseError> {
        let version = topology.attribute("version").unwrap_or("1");
        let Some(Ok(version @ 1..=3)) = version.split('.').next().map(str::parse) else {
            let why = format!("hwloc XML version {version} is not supported; export it as version 2 or 3");
            return Err(error_at(topology, why));
        };
        let root = elements(topology, "object").next();
        let root = root.ok_or_else(|| error_at(topology, "the topology has no <object>"))?;
        let allowed_cpus = bitmap(root, "allowed_cpuset");
        let allowed_memory = bitmap(root, "allowed_nodeset");
        let mut loaded = Self { objects: Vec::new(), version, allowed_cpus, allowed_memory };
        let mut children = Vec::new();
        loaded.add(root, Type::Machine, Vec::new());
        loaded.load_children(root, 0, &mut children)?;
        loaded.objects[0].children = children;
        let levels = loaded.levels().ok_or_else(|| error_at(root, too_deep()))?;
        loaded.merge(levels);
        loaded.number_memory_and_devices(0, &mut [0, 0]);
        Ok(loaded)
    }

    /// The node's host name. Version 3 has it beside the `Machine` object, and older versions have it inside.
    pub(super) fn host_name(&self) -> Option<&'a str> {
        let machine = self.objects[0].element;
        info(machine, "HostName").or_else(|| info(machine.parent_element()?, "HostName"))
    }

    /// The kind of device that an element is, or `None` if it is no device that affects the graph.
    pub(super) fn device(&self, element: Node<'_, '_>) -> Option<Device> {
        let code = number(element, "osdev_type")?;
        let has_code = |&(_, number, bit): &(Device, i64, i64)| {
            if self.version < 3 { code == number } else { code & bit != 0 }
        };
        Device::CODES.into_iter().find(has_code).map(|(device, ..)| device)
    }

    fn add(&mut self, element: Node<'a, 'a>, kind: Type, children: Vec<usize>) -> usize {
        self.objects.push(Object { element, kind, index: 0, children });
        self.objects.len() - 1
    }

    /// Loads the objects inside `parent`, and appends their indexes to `into`. Processors and NUMA nodes that
    /// are not allowed are left out.
    fn load_children(
        &mut self,
        parent: Node<'a, 'a>,
        depth: usize,
        into: &mut Vec<usize>,
    ) -> Result<(), ParseError> {
        if depth == MAX_LEVELS {
            return Err(error_at(parent, too_deep()));
        }
        let parent_cpus = cpus(parent);
        for element in elements(parent, "object") {
            let kind = self.kind(element)?;
            let allows = |set: &Option<Bitmap>| {
                set.as_ref().zip(number(element, "os_index")).is_none_or(|(set, bit)| set.has(bit))
            };
            let allowed = match kind {
                Type::Pu => allows(&self.allowed_cpus),
                Type::Numa => allows(&self.allowed_memory),
                _ => true,
            };
            let mut children = Vec::new();
            self.load_children(element, depth + 1, &mut children)?;
            if kind == Type::Numa && self.version == 1 {
                // Version 1 puts processors inside a NUMA node. Convert that to version 2's form, where they
                // are its siblings.
                if allowed {
                    children.push(self.add(element, kind, Vec::new()));
                }
                if cpus(element) == parent_cpus {
                    into.append(&mut children);
                } else if !children.is_empty() {
                    into.push(self.add(element, Type::NUMA_GROUP, children));
                }
            } else if allowed && !(children.is_empty() && self.has_no_allowed_processors(element, kind)) {
                into.push(self.add(element, kind, children));
            }
        }
        into.sort_by_cached_key(|&child| {
            let Object { element, kind, .. } = self.objects[child];
            let first =
                if kind.contains_processors() { cpus(element).and_then(|set| set.first()) } else { None };
            (kind.order(), first.unwrap_or(usize::MAX))
        });
        Ok(())
    }

    /// Whether an object is of a type that contains processors, but none of its processors are allowed.
    fn has_no_allowed_processors(&self, element: Node<'a, 'a>, kind: Type) -> bool {
        let intersects =
            |set: Bitmap| self.allowed_cpus.as_ref().is_none_or(|allowed| allowed.intersects(&set));
        kind.contains_processors() && !bitmap(element, "cpuset").is_none_or(intersects)
    }

    fn kind(&self, element: Node<'a, 'a>) -> Result<Type, ParseError> {
        let attribute = |name| number(element, name).unwrap_or(0);
        Ok(match required(element, "type")? {
            "Package" | "Socket" => Type::Package,
            "Die" => Type::Die,
            "Group" if element.attribute("subtype").or_else(|| info(element, "Type")) == Some("Die") => {
                Type::Die
            }
            "Group" if self.version == 1 => Type::Group(0, 0),
            "Group" | "Machine" => Type::Group(attribute("kind"), attribute("subkind")),
            "Core" => Type::Core,
            "PU" => Type::Pu,
            "NUMANode" => Type::Numa,
            "MemCache" => Type::MemoryCache,
            "OSDev" => Type::Device,
            "Bridge" | "PCIDev" | "Misc" => Type::Other,
            name if name.ends_with("Cache") => {
                let named = name.get(1..2).and_then(whole_number);
                let instruction = name.ends_with("iCache") || attribute("cache_type") == 2;
                Type::Cache { level: named.unwrap_or(attribute("depth")), instruction }
            }
            other => {
                let known =
                    ["Machine", "Package", "Group", "Core", "PU", "NUMANode", "OSDev", "PCIDev", "Bridge"];
                let hint = hint(other, known);
                return Err(error_at(element, format!("unknown object type `{other}`{hint}")));
            }
        })
    }

    /// The children of an object, apart from memory and devices.
    fn processor_children(&self, object: usize) -> impl Iterator<Item = usize> {
        self.objects[object]
            .children
            .iter()
            .copied()
            .filter(|&child| self.objects[child].kind.contains_processors())
    }

    /// Whether an object has a descendant of this type, not counting memory and devices.
    fn has_below(&self, object: usize, kind: Type) -> bool {
        self.processor_children(object)
            .any(|child| self.objects[child].kind == kind || self.has_below(child, kind))
    }

    /// Divides the tree into levels, from the top, each with objects of one type. A branch of the tree may
    /// skip a level. Returns `None` if there are too many levels.
    fn levels(&self) -> Option<Vec<Vec<usize>>> {
        let kind = |object: usize| self.objects[object].kind;
        let mut levels = Vec::new();
        // The objects whose parents are in a level, but that are not in one themselves. Each turn finds the
        // topmost type among them, and makes a level of the objects of that type.
        let mut front = vec![0];
        while let Some(&first) = front.iter().find(|&&object| kind(object) != Type::Pu).or(front.first()) {
            let higher = |top, &object: &usize| {
                if kind(object) != top && self.has_below(object, top) { kind(object) } else { top }
            };
            let top = front.iter().fold(kind(first), higher);
            let mut level = Vec::new();
            let mut next = Vec::new();
            for object in front {
                if kind(object) == top {
                    level.push(object);
                    next.extend(self.processor_children(object));
                } else {
                    next.push(object);
                }
            }
            levels.push(level);
            if levels.len() > MAX_LEVELS {
                return None;
            }
            front = next;
        }
        Some(levels)
    }

    /// Drops each level of caches or groups whose objects pair one to one with those of an adjacent level.
    /// Then gives the objects of the remaining levels their logical indexes.
    fn merge(&mut self, mut levels: Vec<Vec<usize>>) {
        for depth in (1..levels.len()).rev() {
            let upper = &levels[depth - 1];
            let lower = &levels[depth];
            let above = self.objects[upper[0]].kind;
            let below = self.objects[lower[0]].kind;
            let pinned = |level: &[usize]| {
                level.iter().any(|&object| number(self.objects[object].element, "dont_merge") == Some(1))
            };
            let merge_priority = |kind: Type, level| if pinned(level) { None } else { kind.merge_priority() };
            let keep_lower = match (merge_priority(above, upper), merge_priority(below, lower)) {
                (None, None) => continue,
                (Some(above), Some(below)) => above < below,
                (above, _) => above.is_some(),
            };
            let repeats = |(&parent, &child): (&usize, &usize)| {
                let has_memory =
                    self.objects[parent].children.iter().any(|&c| self.objects[c].kind.order() == 1);
                self.processor_children(parent).eq([child]) && !(below == Type::Pu && has_memory)
            };
            if upper.len() != lower.len() || !upper.iter().zip(lower).all(repeats) {
                continue;
            }
            let lower = levels.remove(depth);
            for (&parent, child) in levels[depth - 1].iter().zip(lower) {
                let mut inner = std::mem::take(&mut self.objects[child].children);
                let mut children = std::mem::take(&mut self.objects[parent].children);
                children.retain(|&other| other != child);
                children.append(&mut inner);
                children.sort_by_key(|&child| self.objects[child].kind.order());
                let Object { element, kind, .. } = self.objects[if keep_lower { child } else { parent }];
                self.objects[parent] = Object { element, kind, index: 0, children };
            }
        }
        for (index, &object) in levels.iter().flat_map(|level| (0..).zip(level)) {
            self.objects[object].index = index;
        }
    }

    /// Gives logical indexes to the NUMA nodes and devices at and below `object`, which belong to no level.
    /// `counts` has the next index for a NUMA node, then the next for a device.
    fn number_memory_and_devices(&mut self, object: usize, counts: &mut [i64; 2]) {
        let is_dma = self.device(self.objects[object].element) == Some(Device::Dma);
        let Object { kind, index, children, .. } = &mut self.objects[object];
        let count = match kind {
            Type::Numa => Some(&mut counts[0]),
            // The hwloc library drops DMA engines as unimportant, so they take no index.
            Type::Device if !is_dma => Some(&mut counts[1]),
            _ => None,
        };
        if let Some(count) = count {
            *index = *count;
            *count += 1;
        }
        for child in children.clone() {
            self.number_memory_and_devices(child, counts);
        }
    }
}

fn too_deep() -> String {
    format!("a topology may have {MAX_LEVELS} levels")
}

/// An attribute as a whole number, or `None` if it is missing or is not one.
pub(super) fn number(element: Node<'_, '_>, attribute: &str) -> Option<i64> {
    whole_number(element.attribute(attribute)?)
}

/// The value of the element's `<info>` child with this name.
pub(super) fn info<'a>(element: Node<'a, 'a>, name: &str) -> Option<&'a str> {
    elements(element, "info").find(|info| info.attribute("name") == Some(name))?.attribute("value")
}

/// All the processors of an object, including those that are not allowed.
fn cpus(element: Node<'_, '_>) -> Option<Bitmap> {
    bitmap(element, "complete_cpuset").or_else(|| bitmap(element, "cpuset"))
}
