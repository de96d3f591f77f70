//! The objects of an hwloc file, arranged and numbered as the hwloc 2 library would load them.

use roxmltree::Node;

use super::bitmap::{Bitmap, bitmap};
use crate::formats::graph::xml_elements::{elements, mistake, required};
use crate::formats::graph::{hint, whole_number};
use crate::text::ParseError;

const MAX_LEVELS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Type {
    Machine,
    Package,
    Die,
    /// With the kind and subkind that keep its level apart from other groups'.
    Group(i64, i64),
    Cache {
        level: i64,
        instruction: bool,
    },
    Core,
    Pu,
    Numa,
    MemoryCache,
    /// Something that the operating system names, such as a disk or a GPU.
    Device,
    /// A bridge, a PCI slot or an annotation.
    Other,
}

impl Type {
    /// What version 1 has in place of a NUMA node with processors inside it.
    const NUMA_GROUP: Self = Self::Group(1001, 0);

    /// Processors come before memory, and memory before devices.
    fn order(self) -> u8 {
        match self {
            Self::Numa | Self::MemoryCache => 1,
            Self::Device | Self::Other => 2,
            _ => 0,
        }
    }

    fn holds_processors(self) -> bool {
        self.order() == 0
    }

    /// Of two levels that repeat each other, the weaker goes; `None` is always kept.
    fn strength(self) -> Option<u8> {
        match self {
            Self::Group(..) => Some(0),
            Self::Cache { instruction, .. } => Some(2 - u8::from(instruction)),
            _ => None,
        }
    }
}

/// The values of `osdev_type` that matter.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Device {
    Disk,
    Display,
    Coprocessor,
    Dma,
}

impl Device {
    /// Each with its number up to version 2, and its bit in version 3. A device with several bits is the first.
    const CODES: [(Self, i64, i64); 4] =
        [(Self::Coprocessor, 5, 8), (Self::Display, 1, 4), (Self::Disk, 0, 1), (Self::Dma, 4, 64)];
}

pub(super) struct Object<'a> {
    pub(super) element: Node<'a, 'a>,
    pub(super) kind: Type,
    /// hwloc's logical index: its place in its level.
    pub(super) index: i64,
    pub(super) children: Vec<usize>,
}

/// The root is first. Objects that were merged away stay here, with nothing leading to them.
pub(super) struct Topology<'a> {
    pub(super) objects: Vec<Object<'a>>,
    version: u8,
    allowed_cpus: Option<Bitmap>,
    allowed_memory: Option<Bitmap>,
}

impl<'a> Topology<'a> {
    pub(super) fn read(topology: Node<'a, 'a>) -> Result<Self, ParseError> {
        let version = topology.attribute("version").unwrap_or("1");
        let Some(Ok(version @ 1..=3)) = version.split('.').next().map(str::parse) else {
            let why = format!("hwloc XML version {version} is not supported; export it as version 2 or 3");
            return Err(mistake(topology, why));
        };
        let root = elements(topology, "object").next();
        let root = root.ok_or_else(|| mistake(topology, "the topology has no <object>"))?;
        let allowed_cpus = bitmap(root, "allowed_cpuset");
        let allowed_memory = bitmap(root, "allowed_nodeset");
        let mut this = Self { objects: Vec::new(), version, allowed_cpus, allowed_memory };
        let mut children = Vec::new();
        this.add(root, Type::Machine, Vec::new());
        this.load_children(root, 0, &mut children)?;
        this.objects[0].children = children;
        let levels = this.levels().ok_or_else(|| mistake(root, too_deep()))?;
        this.merge(levels);
        this.number(0, &mut [0, 0]);
        Ok(this)
    }

    /// Version 3 has it beside the machine, and older ones inside.
    pub(super) fn host_name(&self) -> Option<&'a str> {
        let machine = self.objects[0].element;
        info(machine, "HostName").or_else(|| info(machine.parent_element()?, "HostName"))
    }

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

    /// Loads what is inside an element, less the processors and memory that are not allowed.
    fn load_children(
        &mut self,
        parent: Node<'a, 'a>,
        depth: usize,
        into: &mut Vec<usize>,
    ) -> Result<(), ParseError> {
        if depth == MAX_LEVELS {
            return Err(mistake(parent, too_deep()));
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
                // Version 2 hangs memory beside the processors that version 1 put inside it.
                children.extend(allowed.then(|| self.add(element, kind, Vec::new())));
                if cpus(element) == parent_cpus {
                    into.append(&mut children);
                } else if !children.is_empty() {
                    into.push(self.add(element, Type::NUMA_GROUP, children));
                }
            } else if allowed && !(children.is_empty() && self.is_barred(element, kind)) {
                into.push(self.add(element, kind, children));
            }
        }
        into.sort_by_cached_key(|&child| {
            let Object { element, kind, .. } = self.objects[child];
            let first = cpus(element).filter(|_| kind.holds_processors()).and_then(|set| set.first());
            (kind.order(), first.unwrap_or(usize::MAX))
        });
        Ok(())
    }

    /// Whether an object that should hold processors has none that are allowed.
    fn is_barred(&self, element: Node<'a, 'a>, kind: Type) -> bool {
        let meets = |set: Bitmap| self.allowed_cpus.as_ref().is_none_or(|allowed| allowed.meets(&set));
        kind.holds_processors() && !bitmap(element, "cpuset").is_none_or(meets)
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
                return Err(mistake(element, format!("unknown object type `{other}`{hint}")));
            }
        })
    }

    /// The children that hold processors.
    fn below(&self, object: usize) -> impl Iterator<Item = usize> {
        self.objects[object]
            .children
            .iter()
            .copied()
            .filter(|&child| self.objects[child].kind.holds_processors())
    }

    fn has_below(&self, object: usize, kind: Type) -> bool {
        self.below(object).any(|child| self.objects[child].kind == kind || self.has_below(child, kind))
    }

    /// Slices the tree into levels of one type each, from the top. Branches may skip a level.
    fn levels(&self) -> Option<Vec<Vec<usize>>> {
        let kind = |object: usize| self.objects[object].kind;
        let mut levels = Vec::new();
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
                    next.extend(self.below(object));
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

    /// Drops each level of caches or groups that only repeats its neighbour, and numbers the rest.
    fn merge(&mut self, mut levels: Vec<Vec<usize>>) {
        for depth in (1..levels.len()).rev() {
            let upper = &levels[depth - 1];
            let lower = &levels[depth];
            let above = self.objects[upper[0]].kind;
            let below = self.objects[lower[0]].kind;
            let pinned = |level: &[usize]| {
                level.iter().any(|&object| number(self.objects[object].element, "dont_merge") == Some(1))
            };
            let strength = |kind: Type, level| kind.strength().filter(|_| !pinned(level));
            let keep_lower = match (strength(above, upper), strength(below, lower)) {
                (None, None) => continue,
                (Some(above), Some(below)) => above < below,
                (above, _) => above.is_some(),
            };
            let repeats = |(&parent, &child): (&usize, &usize)| {
                let has_memory =
                    self.objects[parent].children.iter().any(|&c| self.objects[c].kind.order() == 1);
                self.below(parent).eq([child]) && !(below == Type::Pu && has_memory)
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

    /// Numbers the NUMA nodes and the devices, which belong to no level.
    fn number(&mut self, object: usize, counts: &mut [i64; 2]) {
        let is_dma = self.device(self.objects[object].element) == Some(Device::Dma);
        let Object { kind, index, children, .. } = &mut self.objects[object];
        let count = match kind {
            Type::Numa => Some(&mut counts[0]),
            // hwloc drops DMA engines as unimportant.
            Type::Device if !is_dma => Some(&mut counts[1]),
            _ => None,
        };
        if let Some(count) = count {
            *index = std::mem::replace(count, *count + 1);
        }
        for child in children.clone() {
            self.number(child, counts);
        }
    }
}

fn too_deep() -> String {
    format!("a topology may have {MAX_LEVELS} levels")
}

pub(super) fn number(element: Node<'_, '_>, attribute: &str) -> Option<i64> {
    whole_number(element.attribute(attribute)?)
}

pub(super) fn info<'a>(element: Node<'a, 'a>, name: &str) -> Option<&'a str> {
    elements(element, "info").find(|info| info.attribute("name") == Some(name))?.attribute("value")
}

/// All the processors of an object, allowed or not.
fn cpus(element: Node<'_, '_>) -> Option<Bitmap> {
    bitmap(element, "complete_cpuset").or_else(|| bitmap(element, "cpuset"))
}
