//! Turns a request's parts into levels, multiplying out its xor-slots.

use smallvec::SmallVec;

use super::MatchOptions;
use crate::graph::{Graph, ResourceType};
use crate::matcher::{Level, Target, Weights};
use crate::request::{Bundle, Count, PartId, PartKind, Request};
use crate::text::units;

const MAX_LEVELS: usize = 1 << 14;
const MAX_VARIANTS: usize = 1024;

pub(super) struct Builder<'a> {
    pub(super) graph: &'a Graph,
    pub(super) request: &'a Request,
    pub(super) reading: MatchOptions,
    /// Children come before their parents, and variants share the levels that they have in common.
    pub(super) levels: Vec<Level>,
    /// Why the first part that can match nothing cannot. Another alternative still may.
    pub(super) obstacle: Option<String>,
}

impl Builder<'_> {
    /// Each list of levels that could stand for a part's children.
    pub(super) fn children(
        &mut self,
        parent: Option<PartId>,
        exclusive: bool,
    ) -> Result<Vec<Vec<PartId>>, String> {
        // Each entry is one child, or all of the xor-slots, with the levels that could stand for it.
        let mut choices = Vec::new();
        let mut either = None::<Vec<PartId>>;
        let siblings = || (0..).zip(&self.request.parts).filter(move |(_, part)| part.parent == parent);
        for (id, part) in siblings() {
            if self.reading.as_fluxion && siblings().any(|(other, _)| other != id && self.clash(id, other)) {
                return Ok(self.rule_out("as in Fluxion, siblings must differ in type, and a slot can have none; merge them, or move them into the slot".into()));
            }
            let levels = self.part(id, exclusive)?;
            match part.kind {
                PartKind::Bundle(Bundle::Either) => either.get_or_insert_default().extend(levels),
                _ => choices.push((id, levels)),
            }
        }
        // An or-slot that can match nothing leaves the others.
        let live: Vec<PartId> =
            choices.iter().filter(|(_, levels)| !levels.is_empty()).map(|(id, _)| *id).collect();
        choices.retain(|(id, levels)| {
            !levels.is_empty() || !live.iter().any(|&other| self.are_alternatives(*id, other))
        });
        let choices = choices.into_iter().map(|(_, levels)| levels).chain(either);
        let mut variants = vec![Vec::new()];
        for options in choices {
            match options[..] {
                [only] => variants.iter_mut().for_each(|variant| variant.push(only)),
                _ if variants.len() * options.len() > MAX_VARIANTS => return Err(too_many()),
                _ => {
                    let with = |variant: &Vec<PartId>| {
                        options.iter().map(|&option| [&variant[..], &[option]].concat()).collect::<Vec<_>>()
                    };
                    variants = variants.iter().flat_map(with).collect();
                }
            }
        }
        variants.into_iter().map(|variant| self.join_or_slots(variant)).collect()
    }

    fn rule_out<T>(&mut self, why: String) -> Vec<T> {
        self.obstacle.get_or_insert(why);
        Vec::new()
    }

    /// Whether Fluxion's traverser would give up on these siblings.
    fn clash(&self, a: PartId, b: PartId) -> bool {
        match [a, b].map(|id| &self.request.parts[usize::from(id)].kind) {
            [PartKind::Resource(one), PartKind::Resource(other)] => one == other,
            [PartKind::Bundle(Bundle::Either), PartKind::Bundle(Bundle::Either)] => false,
            [PartKind::Bundle(_), PartKind::Bundle(_)] => {
                !self.reading.flexible && !self.are_alternatives(a, b)
            }
            _ => true,
        }
    }

    /// Each level that could stand for a part.
    fn part(&mut self, id: PartId, inherited: bool) -> Result<Vec<PartId>, String> {
        let graph = self.graph;
        let part = &self.request.parts[usize::from(id)];
        let count = part.count.clone().check()?;
        let (target, count) = match &part.kind {
            PartKind::Bundle(Bundle::Either) => (Target::Bundle(Bundle::Slot), count),
            PartKind::Bundle(group) => (Target::Bundle(*group), count),
            PartKind::Resource(name) => {
                let Some(kind) = graph.kind(name) else { return Ok(self.rule_out(graph.lacks(name))) };
                if inherited && part.exclusive == Some(false) {
                    return Ok(self.rule_out(format!("`{name}` cannot be shared inside a slot or an exclusive resource; drop `exclusive: false`")));
                }
                (Target::Type(kind), in_steps(graph, kind, &count, part.unit.as_deref()))
            }
        };
        let exclusive = inherited
            || part.exclusive == Some(true)
            || matches!(target, Target::Bundle(Bundle::Slot | Bundle::OnNode));
        let variants = self.children(Some(id), exclusive)?;
        let level = |children| {
            let mut level = self.level(id, target, count.clone(), children)?;
            level.exclusive = exclusive;
            self.push(level)
        };
        variants.into_iter().map(level).collect()
    }

    /// Replaces sibling slots that are alternatives with one level. The last one's count holds, as in Fluxion.
    fn join_or_slots(&mut self, siblings: Vec<PartId>) -> Result<Vec<PartId>, String> {
        if siblings.len() < 2 {
            return Ok(siblings);
        }
        let mut sets: Vec<Vec<PartId>> = Vec::new();
        let part_of = |level: PartId| self.levels[usize::from(level)].part;
        for id in siblings {
            match sets.iter_mut().find(|set| self.are_alternatives(part_of(set[0]), part_of(id))) {
                Some(set) => set.push(id),
                None => sets.push(vec![id]),
            }
        }
        let join = |set: Vec<PartId>| match set[..] {
            [_, .., last] => {
                let Level { part, count, .. } = &self.levels[usize::from(last)];
                let level = self.level(*part, Target::Bundle(Bundle::Either), count.clone(), set)?;
                self.push(level)
            }
            _ => Ok(set[0]),
        };
        sets.into_iter().map(join).collect()
    }

    fn are_alternatives(&self, a: PartId, b: PartId) -> bool {
        let [a, b] = [a, b].map(|id| &self.request.parts[usize::from(id)]);
        [a, b].iter().all(|part| part.kind == PartKind::Bundle(Bundle::Slot))
            && (self.reading.flexible || (a.label.is_some() && a.label == b.label))
    }

    fn level(
        &self,
        id: PartId,
        target: Target,
        count: Count,
        children: Vec<PartId>,
    ) -> Result<Level, String> {
        if children.is_empty() && matches!(target, Target::Bundle(_)) {
            return Err("a slot needs resources in it".into());
        }
        let part = &self.request.parts[usize::from(id)];
        // Fluxion finds a slot beneath sockets only in a node that is taken whole; a cluster does so in any node.
        let parent = part.parent.map(|parent| &self.request.parts[usize::from(parent)]);
        let skips = matches!(target, Target::Bundle(_))
            && parent.is_some_and(|parent| match &parent.kind {
                PartKind::Resource(kind) if kind == "node" => {
                    !self.reading.as_fluxion || self.reading.whole_nodes || parent.exclusive == Some(true)
                }
                _ => false,
            });
        Ok(Level {
            part: id,
            parent: None,
            target,
            count,
            children,
            deep: part.deep || skips || part.parent.is_none(),
            exclusive: true,
            labelled: self.reading.as_fluxion && part.label.is_some(),
            whole: part.exclusive == Some(true),
            is_task_slot: part.slot.is_some(),
            host_kinds: 0,
            options: Vec::new(),
            needs: SmallVec::new(),
            in_hosts: false,
            kinds: 0,
            members_overlap: false,
            takes_turns: false,
            weights: Weights::default(),
        })
    }

    /// Fills in what follows from a level's children, and stores it.
    fn push(&mut self, mut level: Level) -> Result<PartId, String> {
        if self.levels.len() == MAX_LEVELS {
            return Err(too_many());
        }
        let graph = self.graph;
        let id = self.levels.len() as PartId;
        level.children.iter().for_each(|&child| _ = self.levels[usize::from(child)].parent.get_or_insert(id));
        let children: SmallVec<[&Level; 4]> =
            level.children.iter().map(|&child| &self.levels[usize::from(child)]).collect();
        level.kinds = children.iter().fold(0, |kinds, child| kinds | child.kinds);
        match level.target {
            Target::Type(kind) => {
                (level.in_hosts, level.weights) =
                    (graph.facts(kind).only_in_hosts, Weights::of_kind(graph.facts(kind)));
                level.kinds |= kind.bit();
                level.needs.extend(level.exclusive.then_some((kind, 1)));
            }
            Target::Bundle(Bundle::Either) => {
                level.in_hosts = children.iter().all(|option| option.in_hosts);
                level.weights = Weights::of_any(children.iter().map(|option| &option.weights));
                level.options = children.iter().map(|option| option.host_kinds).collect();
                level.host_kinds = level.options.iter().fold(0, |all, kinds| all | kinds);
            }
            Target::Bundle(_) => {
                level.in_hosts = children.iter().any(|member| member.in_hosts);
                level.weights =
                    Weights::of_all(children.iter().map(|member| (&member.weights, member.instances(graph))));
            }
        }
        if level.target != Target::Bundle(Bundle::Either) {
            level.members_overlap = overlap(children.iter().copied());
            for child in children.iter() {
                level.include(graph, child);
            }
        }
        // Each such slot searches its host again, so nesting them would multiply the work at every level.
        let own_turns = level.target == Target::Bundle(Bundle::Either)
            || (level.members_overlap && matches!(level.target, Target::Bundle(_)));
        level.takes_turns = children.iter().any(|child| child.takes_turns);
        if own_turns && level.takes_turns {
            return Err("or-slots, and slots that name a type twice, cannot be nested in one another; use xor_slot, or merge the entries".into());
        }
        level.takes_turns |= own_turns;
        drop(children);
        self.levels.push(level);
        Ok(id)
    }
}

impl Level {
    /// The fewest and the most vertices or slots that can make up its count.
    pub(crate) fn instances(&self, graph: &Graph) -> (u64, u64) {
        match self.target {
            Target::Type(kind) => {
                let facts = graph.facts(kind);
                // A pool's smallest part is tiny, but a count cannot come from more pools than lie side by side.
                let within_reach = if self.deep { u64::MAX } else { facts.most_siblings };
                (
                    self.count.min.div_ceil(facts.largest),
                    self.count.max.div_ceil(facts.smallest).min(within_reach),
                )
            }
            Target::Bundle(_) => (self.count.min, self.count.max),
        }
    }

    fn include(&mut self, graph: &Graph, child: &Level) {
        let own = match child.target {
            Target::Type(kind) => Some(kind),
            Target::Bundle(_) => None,
        };
        if !child.deep && child.options.is_empty() {
            self.host_kinds |= own.map_or(child.host_kinds, ResourceType::bit);
        }
        for &(kind, amount) in &child.needs {
            // One large vertex may stand for many units of a count, and holds its children only once.
            let amount = if own == Some(kind) {
                child.count.min
            } else {
                amount.saturating_mul(child.instances(graph).0)
            };
            match self.needs.iter_mut().find(|(known, _)| *known == kind) {
                Some((_, total)) => *total = total.saturating_add(amount),
                None => self.needs.push((kind, amount)),
            }
        }
    }
}

/// Whether two of these siblings could want the same vertex.
fn overlap<'a>(siblings: impl Iterator<Item = &'a Level>) -> bool {
    let mut seen = 0;
    let mut found = false;
    for level in siblings {
        found |= seen & level.kinds != 0;
        seen |= level.kinds;
    }
    found
}

fn too_many() -> String {
    format!("the xor-slots allow more than {MAX_VARIANTS} combinations; offer fewer")
}

/// Converts a count from the request's unit, or else the graph's, to the steps that sizes are in.
fn in_steps(graph: &Graph, kind: ResourceType, count: &Count, unit: Option<&str>) -> Count {
    let (times, over) = match (unit.and_then(units::unit_bytes), graph.step_bytes(kind)) {
        (Some(unit), Some(step)) => (unit, step),
        _ => (graph.steps_per_unit(kind), 1),
    };
    let convert =
        |n: u64| (u128::from(n) * u128::from(times)).div_ceil(over.into()).try_into().unwrap_or(u64::MAX);
    count.converted(convert)
}
