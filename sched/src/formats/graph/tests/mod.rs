//! Tests of the graph readers. This file has a sample of each format, and the functions that the tests share.

mod encodings;
mod errors;
mod formats;
mod fuzz;

use std::io::Read;

use super::{Format, ReadOptions};
use crate::graph::{Graph, Inventory};

const JGF: &str = r#"{"graph": {"nodes": [
{"id": "0", "metadata": {"type": "cluster", "basename": "lab", "paths": {"containment": "/lab0"}}},
{"id": "1", "metadata": {"type": "node", "name": "n07", "rank": 3, "properties": {"site": "Zürich 🏔"},
  "paths": {"containment": "/lab0/n07", "power": "/panel0/n07"}}},
{"id": "2", "metadata": {"type": "core", "id": 0, "rank": 3}},
{"id": "3", "metadata": {"type": "ssd", "id": 4, "size": 1024, "unit": "GiB", "paths": {"containment": "/lab0/n07/ssd0"}}},
{"id": "4", "metadata": {"type": "core", "id": 1, "rank": 3, "status": 1}},
{"id": "5", "metadata": {"type": "panel", "id": 0, "paths": {"power": "/panel0"}}},
{"id": "6", "metadata": {"type": "watt", "size": 50, "paths": {"power": "/panel0/n07/watt6"}}}
], "edges": [
{"source": "0", "target": "1"},
{"source": "1", "target": "2", "metadata": {"subsystem": "containment"}},
{"source": "1", "target": "3", "metadata": {"name": {"containment": "contains"}}},
{"source": "3", "target": "1", "metadata": {"name": {"containment": "in"}}},
{"source": "1", "target": "4"},
{"source": "5", "target": "1", "metadata": {"subsystem": "power"}},
{"source": "1", "target": "6", "metadata": {"subsystem": "power"}}
]}}"#;

const RV1: &str = r#"{"version": 1, "execution": {
"R_lite": [{"rank": "2,9", "children": {"core": "0-69", "gpu": "1,3"}}, {"rank": "4", "children": {"core": "5"}}],
"nodelist": ["b[08-09]", "login"],
"properties": {"fast": "2-4,100", "big": "4"}}}"#;

const GRUG: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<!-- site -- racks -- nodes -->
<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="n" for="edge" attr.name="multi_scale"><default>2</default></key>
<graph>
<node id="site"><data key="root">1</data><data key="type">cluster</data><data key="basename">lab</data></node>
<node id="rack"><data key="type">rack</data></node>
<node id="pdu"><data key="type">pdu</data></node>
<node id="node"><data key="type">node</data><data key="basename">n</data></node>
<node id="ram"><data key="type">memory</data><data key="size">16</data><data key="unit">GB</data></node>
<node id="panel"><data key="root">1</data><data key="type">panel</data><data key="subsystem">power</data></node>
<node id="fed"><data key="type">pdu</data></node>
<node id="load"><data key="type">node</data></node>
<node id="watt"><data key="type">watt</data><data key="subsystem">power</data></node>
<edge source="site" target="rack"/>
<edge source="rack" target="pdu"><data key="n">1</data><data key="id_scope">-1</data></edge>
<edge source="rack" target="node"><data key="id_scope">1</data><data key="id_start">10</data><data key="id_stride">5</data></edge>
<edge source="node" target="ram"><data key="id_scope">1</data></edge>
<edge source="panel" target="fed"><data key="e_subsystem">power</data><data key="gen_method">ASSOCIATE_IN</data></edge>
<edge source="fed" target="load"><data key="e_subsystem">power</data><data key="gen_method">ASSOCIATE_BY_PATH_IN</data></edge>
<edge source="fed" target="watt"><data key="e_subsystem">power</data></edge>
</graph>
</graphml>"#;

const HWLOC_1: &str = r#"<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc.dtd">
<topology>
<object type="Machine" cpuset="0xf" allowed_cpuset="0x7"><info name="HostName" value="box12"/>
 <object type="NUMANode" cpuset="0x3"><object type="Socket" cpuset="0x3">
  <object type="Cache" depth="3" cache_size="2097152" cpuset="0x3">
   <object type="Core" cpuset="0x1"><object type="PU" os_index="0" cpuset="0x1"/></object>
   <object type="Core" cpuset="0x2"><object type="PU" os_index="1" cpuset="0x2"/></object>
 </object></object>
  <object type="PCIDev"><object type="OSDev" name="opencl0d2" osdev_type="5"/></object>
 </object>
 <object type="NUMANode" cpuset="0xc"><object type="Socket" cpuset="0xc">
  <object type="Cache" depth="3" cache_size="2097152" cpuset="0xc">
   <object type="Core" cpuset="0x4"><object type="PU" os_index="2" cpuset="0x4"/></object>
   <object type="Core" cpuset="0x8"><object type="PU" os_index="3" cpuset="0x8"/></object>
 </object></object></object>
 <object type="OSDev" name="sda" osdev_type="0"><info name="Size" value="480103981"/></object>
</object>
</topology>"#;

const HWLOC_2: &str = r#"<topology version="2.0">
<object type="Machine" cpuset="0xf"><info name="HostName" value="box"/>
 <object type="Package" cpuset="0xf">
  <object type="NUMANode" os_index="0" cpuset="0xf"/>
  <object type="L2Cache" cache_size="524288" cpuset="0x3">
   <object type="Core" cpuset="0x1"/><object type="Core" cpuset="0x2"/>
  </object>
  <object type="L2Cache" cache_size="524288" cpuset="0xc">
   <object type="Core" cpuset="0x4"/><object type="Core" cpuset="0x8"/>
  </object>
 </object>
 <object type="OSDev" name="card0" osdev_type="1"/><object type="OSDev" name="rsmi1" osdev_type="1"/>
</object>
</topology>"#;

const TOML: &str = "# Two racks.\n[[rack]]\nname = 'r[0-1]'\n[[rack.nodes]]\nnames = 'n[0-3]'\ncores = 4\n";

fn parse(text: &str) -> Inventory {
    Inventory::parse(text.as_bytes()).unwrap()
}

fn read(text: &str, options: &ReadOptions) -> Inventory {
    Inventory::read(text.as_bytes(), options).unwrap()
}

/// Options that read the `power` subsystem.
fn power() -> ReadOptions {
    ReadOptions { subsystem: Some("power".into()), ..ReadOptions::default() }
}

/// Options that accept only this format.
fn only(format: Format) -> ReadOptions {
    ReadOptions { format: Some(format), ..ReadOptions::default() }
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = Vec::new();
    flate2::read::GzEncoder::new(bytes, flate2::Compression::fast()).read_to_end(&mut packed).unwrap();
    packed
}

/// Describes each vertex in one line: its path, type and id, then each detail that is not the default.
fn outline(inventory: Inventory) -> Vec<String> {
    let graph = Graph::new(inventory).unwrap();
    let line = |id| {
        let vertex = &graph[id];
        let inventory = graph.inventory();
        let leaves = vertex.everything().count_ones();
        let unit = &inventory.types[vertex.kind.index()].unit;
        let mut words = vec![graph.path(id), format!("{}:{}", graph.type_name(vertex.kind), vertex.id)];
        if leaves > 1 {
            words.push(format!("x{leaves}"));
        }
        if vertex.rank != -1 {
            words.push(format!("rank={}", vertex.rank));
        }
        if vertex.size != 1 {
            words.push(format!("size={}{unit}", vertex.size));
        }
        if vertex.down != 0 {
            words.push(format!("down={:b}", vertex.down));
        }
        words.extend(vertex.properties.iter().map(|(key, value)| format!("{key}={value}")));
        words.extend(
            inventory.aliases.iter().filter(|alias| alias.0 == id).map(|alias| format!("aka {}", alias.1)),
        );
        let crossings = inventory.cross_edges.iter().filter(|edge| edge.1 == id);
        words.extend(crossings.map(|edge| format!("under {}", graph.path(edge.0))));
        words.join(" ")
    };
    graph.vertices().map(line).collect()
}
