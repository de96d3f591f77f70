//! Tests that a file of each format gives the vertices that it describes.

use super::*;

#[test]
fn jgf_fills_in_defaults_and_packs_leaves_into_bitmaps() {
    let expected = [
        "/lab0 cluster:0",
        "/lab0/n07 node:7 rank=3 site=Zürich 🏔",
        "/lab0/n07/core0 core:0 x2 rank=3 down=10",
        "/lab0/n07/ssd0 ssd:4 size=1024GiB",
    ];
    assert_eq!(outline(parse(JGF)), expected);
    assert_eq!(parse(JGF).vertices[3].name(), "ssd4");
}

#[test]
fn jgf_gives_the_tree_of_another_subsystem() {
    let expected = [
        "/panel0 panel:0",
        "/panel0/n07 node:7 rank=3 site=Zürich 🏔 aka /lab0/n07",
        "/panel0/n07/watt6 watt:6 size=50",
    ];
    assert_eq!(outline(read(JGF, &power())), expected);
}

#[test]
fn jgf_may_list_keys_in_any_order_and_use_any_ids() {
    // `serde_json` sorts keys, which puts `edges` before `nodes`.
    let sorted = serde_json::from_str::<serde_json::Value>(JGF).unwrap();
    assert_eq!(parse(&format!("{sorted:#}")), parse(JGF));
    let renamed =
        JGF.replace("\"1\"", "\"a node\"").replace("\"2\"", "\"04\"").replace("\"3\"", "\"2000000000\"");
    assert_eq!(parse(&renamed), parse(JGF));
}

#[test]
fn leaves_with_an_alias_or_a_second_parent_stand_alone() {
    let core = |id, paths| format!(r#"{{"id": {id}, "metadata": {{"type": "core", "paths": {{{paths}}}}}}}"#);
    let cores = [
        core(1, ""),
        core(2, r#""containment": "/c/x", "power": "/p0/core2""#),
        core(3, ""),
        core(4, ""),
        core(5, ""),
    ];
    let edges = [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5), (0, 6), (6, 4)].map(|(from, to)| {
        format!(r#"{{"source": {from}, "target": {to}, "metadata": {{"subsystem": "power"}}}}"#)
    });
    let text = format!(
        r#"{{"graph": {{"nodes": [{{"id": 0, "metadata": {{"type": "p", "paths": {{"power": "/p0"}}}}}}, {},
        {{"id": 6, "metadata": {{"type": "hub"}}}}], "edges": [{}]}}}}"#,
        cores.join(","),
        edges.join(",")
    );
    let expected = [
        "/p0 p:0",
        "/p0/core1 core:1",
        "/p0/core2 core:2 aka /c/x",
        "/p0/core3 core:3",
        "/p0/core4 core:4 under /p0/hub6",
        "/p0/core5 core:5",
        "/p0/hub6 hub:6",
    ];
    assert_eq!(outline(read(&text, &power())), expected);
}

#[test]
fn rv1_names_ranks_in_rising_order() {
    let expected = [
        "/cluster0 cluster:0",
        "/cluster0/b08 node:8 rank=2 fast=",
        "/cluster0/b08/core0 core:0 x64 rank=2",
        "/cluster0/b08/core64 core:64 x6 rank=2",
        "/cluster0/b08/gpu1 gpu:1 rank=2",
        "/cluster0/b08/gpu3 gpu:3 rank=2",
        "/cluster0/b09 node:9 rank=4 big= fast=",
        "/cluster0/b09/core5 core:5 rank=4",
        "/cluster0/login node:-1 rank=9",
    ];
    assert_eq!(outline(parse(RV1))[..9], expected);
}

#[test]
fn an_r_document_is_its_graph_unless_rv1_is_asked_for() {
    let both = RV1.replacen('{', &format!(r#"{{"scheduling": {JGF}, "#), 1);
    assert_eq!(parse(&both), parse(JGF));
    assert_eq!(read(&both, &only(Format::Jgf)), parse(JGF));
    assert_eq!(read(&both, &only(Format::Rv1)), parse(RV1));
}

#[test]
fn grug_multiplies_with_scoped_ids() {
    let expected = [
        "/lab0 cluster:0",
        "/lab0/rack0 rack:0",
        "/lab0/rack0/n10 node:10 rank=0",
        "/lab0/rack0/n10/memory0 memory:0 x2 size=16GB",
        "/lab0/rack0/n15 node:15 rank=1",
        "/lab0/rack0/n15/memory2 memory:2 x2 size=16GB",
        "/lab0/rack0/pdu pdu:-1",
        "/lab0/rack1 rack:1",
        "/lab0/rack1/n20 node:20 rank=2",
        "/lab0/rack1/n20/memory0 memory:0 x2 size=16GB",
        "/lab0/rack1/n25 node:25 rank=3",
        "/lab0/rack1/n25/memory2 memory:2 x2 size=16GB",
        "/lab0/rack1/pdu pdu:-1",
    ];
    assert_eq!(outline(parse(GRUG)), expected);
}

#[test]
fn grug_associates_into_another_subsystem() {
    let expected = [
        "/panel0 panel:0",
        "/panel0/pdu pdu:-1 aka /lab0/rack0/pdu",
        "/panel0/pdu/n10 node:10 rank=0 aka /lab0/rack0/n10",
        "/panel0/pdu/n15 node:15 rank=1 aka /lab0/rack0/n15",
        "/panel0/pdu/watt0 watt:0 x2",
        "/panel0/pdu pdu:-1 aka /lab0/rack1/pdu",
        "/panel0/pdu/n20 node:20 rank=2 aka /lab0/rack1/n20",
        "/panel0/pdu/n25 node:25 rank=3 aka /lab0/rack1/n25",
        "/panel0/pdu/watt0 watt:0 x2",
    ];
    assert_eq!(outline(read(GRUG, &power())), expected);
}

#[test]
fn grug_associations_within_containment_are_cross_edges() {
    let hub = r#"<node id="hub"><data key="type">hub</data></node><node id="port"><data key="type">pdu</data></node>
        <edge source="site" target="hub"><data key="n">1</data></edge>
        <edge source="hub" target="port"><data key="gen_method">ASSOCIATE_IN</data></edge></graph>"#;
    let mut lines = outline(parse(&GRUG.replace("</graph>", hub)));
    lines.retain(|line| line.contains("under"));
    assert_eq!(lines, ["/lab0/rack0/pdu pdu:-1 under /lab0/hub0", "/lab0/rack1/pdu pdu:-1 under /lab0/hub0"]);
}

#[test]
fn hwloc_1_drops_disallowed_cores_and_redundant_levels() {
    let expected = [
        "/cluster0 cluster:0",
        "/cluster0/box12 node:12 rank=0",
        "/cluster0/box12/socket0 socket:0",
        "/cluster0/box12/socket0/core0 core:0",
        "/cluster0/box12/socket0/core0/pu0 pu:0",
        "/cluster0/box12/socket0/core1 core:1",
        "/cluster0/box12/socket0/core1/pu1 pu:1",
        "/cluster0/box12/socket0/gpu2 gpu:2",
        "/cluster0/box12/socket0/numanode0 numanode:0",
        "/cluster0/box12/socket1 socket:1",
        "/cluster0/box12/socket1/core2 core:2",
        "/cluster0/box12/socket1/core2/pu2 pu:2",
        "/cluster0/box12/socket1/numanode1 numanode:1",
        "/cluster0/box12/storage1 storage:1 size=480 LinuxDeviceID=-1",
    ];
    assert_eq!(outline(parse(HWLOC_1)), expected);
}

#[test]
fn hwloc_2_keeps_only_what_is_allowed() {
    let allowlist = ["node", "L2cache", "core", "gpu"].map(String::from).into();
    let expected = [
        "/cluster0 cluster:0",
        "/cluster0/box node:-1 rank=0",
        "/cluster0/box/L2cache0 cache:0 size=512",
        "/cluster0/box/L2cache0/core0 core:0 x2",
        "/cluster0/box/L2cache1 cache:1 size=512",
        "/cluster0/box/L2cache1/core2 core:2 x2",
        "/cluster0/box/gpu1 gpu:1",
    ];
    assert_eq!(outline(read(HWLOC_2, &ReadOptions { allowlist, ..ReadOptions::default() })), expected);
}

#[test]
fn a_cluster_takes_cores_memory_and_one_gpu_for_each_card_from_hwloc_3() {
    let text = r#"<topology version="3.0">
<object type="Machine" cpuset="0x3">
 <object type="NUMANode" os_index="0" local_memory="2147483648"/>
 <object type="Core" cpuset="0x3"><object type="PU" os_index="0" cpuset="0x1"/><object type="PU" os_index="1" cpuset="0x2"/></object>
 <object type="PCIDev" pci_busid="0000:3b:00.0">
  <object type="OSDev" name="cuda0" osdev_type="12"/><object type="OSDev" name="opencl0d0" osdev_type="12"/>
 </object>
 <object type="PCIDev" pci_busid="0000:af:00.0"><object type="OSDev" name="nvml1" osdev_type="4"/></object>
 <object type="PCIDev" pci_busid="0000:02:00.0"><object type="OSDev" name="card0" osdev_type="4"/></object>
 <object type="OSDev" name="sda" osdev_type="1"><info name="Size" value="480000000KiB"/></object>
</object>
<info name="HostName" value="box"/>
</topology>"#;
    let expected = [
        "/cluster0 cluster:0",
        "/cluster0/box node:-1 rank=0",
        "/cluster0/box/core0 core:0",
        "/cluster0/box/gpu0 gpu:0 x2",
        "/cluster0/box/numanode0 numanode:0",
        "/cluster0/box/storage4 storage:4 size=480 LinuxDeviceID=-1",
        "/cluster0/box/memory0 memory:0 rank=0 size=2048GiB",
    ];
    assert_eq!(outline(read(text, &ReadOptions::for_cluster())), expected);
}
