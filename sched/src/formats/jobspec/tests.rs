//! Tests of reading jobspecs, shapes and constraints: what they mean, and which errors they give.

use std::time::Duration;

use serde_json::{Value, json};

use super::*;
use crate::graph::{Graph, Inventory};
use crate::request::{Constraint, Part, PartKind, TaskCount};
use crate::testing;

pub(super) const YAML: &str = "\
version: 1
resources:
  - type: node
    count: {min: 2, max: 8, operator: '*', operand: 2}
    exclusive: true
    with:
      - type: slot
        count: 3
        label: work
        with:
          - {type: memory, count: '4,16', unit: GB}
tasks:
  - command: [solve, 1.10, 007, true]
    slot: work
    count: {total: 5}
attributes:
  system:
    duration: 1000
    cwd: /scratch
    job: {name: é}
    environment: {LEVEL: 2.50, OLD: null}
    constraints: {properties: [fast]}
";

/// The same jobspec as [`YAML`], with every liberty that berth allows in JSON.
pub(super) const JSON: &str = r#"// A comment.
{	"version": "1", /* quoted */
	"resources": [{"type": "node", "count": "2-8:2:*", "exclusive": "True", "with": [
		{"type": "slot", "count": 3.0, "label": "work", # the tasks' place
		 "with": [{"type": "memory", "count": "[4,16]", "unit": "GB"},]}]}],
	"tasks": [{"command": ["solve", 1.10, "007", true], "slot": "work", "count": {"total": "5"}}],
	"attributes": {"user": {"url": "http://x/*"}, "system": {"duration": 1e3, "cwd": "\/scratch",
		"job": {"name": "\u00e9"}, "environment": {"LEVEL": 2.50, "OLD": null},
		"constraints": {"properties": ["fast"]}}}
}
"#;

fn parse(text: &str) -> Jobspec {
    Jobspec::parse(text.as_bytes()).unwrap()
}

fn refusal(text: &str) -> String {
    Jobspec::parse(text.as_bytes()).unwrap_err().to_string()
}

#[track_caller]
fn assert_starts(text: &str, start: &str) {
    assert!(text.starts_with(start), "{text}");
}

/// Describes each part as `parent>kind=min`, followed by `!` if it is exclusive, `?` if it is shared, and
/// `@slot` if tasks run in it.
fn outline(jobspec: &Jobspec) -> String {
    let part = |part: &Part| {
        let kind = match &part.kind {
            PartKind::Resource(kind) => kind.clone(),
            PartKind::Bundle(bundle) => format!("{bundle:?}"),
        };
        let parent = part.parent.map(|parent| format!("{parent}>")).unwrap_or_default();
        let exclusive = part.exclusive.map_or("", |exclusive| if exclusive { "!" } else { "?" });
        let slot_name = part.slot.as_ref().map(|slot_name| format!("@{slot_name}")).unwrap_or_default();
        format!(
            "{parent}{kind}={}{}{exclusive}{slot_name}",
            part.count.min,
            part.unit.as_deref().unwrap_or("")
        )
    };
    jobspec.request.parts.iter().map(part).collect::<Vec<_>>().join(" ")
}

#[test]
fn every_field_is_read() {
    let jobspec = parse(YAML);
    assert_eq!(outline(&jobspec), "node=2! 0>Slot=3@work 1>memory=4GB");
    assert_eq!(jobspec.request.parts[0].count.largest_within(7), Some(4));
    assert_eq!(jobspec.request.parts[2].count.largest_within(15), Some(4));
    assert_eq!(jobspec.request.constraint, "fast".parse().unwrap());
    assert_eq!(jobspec.tasks[0].command, ["solve", "1.10", "007", "true"]);
    assert_eq!(jobspec.tasks[0].count, TaskCount::Total(5));
    assert_eq!(jobspec.limit, Some(Duration::from_secs(1000)));
    assert_eq!((jobspec.cwd.as_deref(), jobspec.name.as_deref()), (Some("/scratch"), Some("é")));
    assert_eq!(jobspec.environment, [("LEVEL".into(), Some("2.50".into())), ("OLD".into(), None)].into());
}

#[test]
fn files_as_people_save_them_read_like_clean_ones() {
    let clean = format!("{:?}", parse(YAML));
    let merged = YAML
        .replace("attributes:", "attributes:\n  user: [&usual {duration: 1000., cwd: /tmp}] # reused")
        .replace("duration: 1000\n", "<<: *usual\n");
    let flow = JSON.split_once('\n').unwrap().1.replace("/* quoted */", "").replace("\"version\"", "version");
    let flow = format!("---\n{flow}");
    let classic_mac = JSON.replace('\n', "\r");
    for text in [YAML, JSON, &merged, &flow, &classic_mac, &format!("# note\n---\n{YAML}---\n")] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [text.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(format!("{:?}", Jobspec::parse(bytes).unwrap()), clean, "{text}");
        }
    }
}

#[test]
fn alternatives_may_share_a_label() {
    for (kind, bundle) in [("slot", "Slot"), ("xor_slot", "XorSlot")] {
        let slot = |inside| testing::want(kind, 1, &[testing::want(inside, 2, &[])]);
        let jobspec = testing::jobspec(&[slot("core"), slot("gpu")], 0);
        assert_eq!(outline(&jobspec), format!("{bundle}=1@task 0>core=2 {bundle}=1@task 2>gpu=2"));
    }
    let per_resource = parse(&YAML.replace("total: 5", "per_resource: {type: memory, count: 2}"));
    assert_eq!(outline(&per_resource), "node=2! 0>Slot=3 1>memory=4GB@work/memory");
}

#[test]
fn an_error_is_shown_where_it_is() {
    let cases = [
        ("count: 3", "cuont: 3", "line 8, column 9: unknown field `cuont`; did you mean `count`?"),
        ("duration", "durration", "line 18, column 5: unknown field `durration`; did you mean `duration`?"),
        ("cwd", "CWD", "line 19, column 5: unknown field `CWD`; did you mean `cwd`?"),
        ("properties", "propertys", "line 22, column 19: unknown field `propertys`; did you mean"),
        ("label: work", "", "line 7, column 9: a slot needs a `label`"),
        ("label: work", "id: '3'", "line 9, column 13: `id` on `slot` is not supported"),
        ("label: work", "count: 4", "line 9, column 9: `count` is given twice"),
        ("count: 3", "count:", "line 8, column 9: `count` must be a number"),
        ("count: 3", "count: 2.5", "line 8, column 16: `2.5` is not a count"),
        ("count: 3", "count: 1000000000000000000", "line 8, column 16: this count and those above"),
        ("max: 8, ", "", "line 4, column 12: `operator` needs a `max`"),
        ("[fast]", "[é, a|b]", "line 22, column 35: `a|b` is not a valid property"),
        ("properties: [fast]", "ranks: ['3-1']", "line 22, column 27: `3-1` is neither"),
        ("properties: [fast]", "hostlist: ['n[1']", "line 22, column 30: bad hostlist"),
        ("1000", "-1", "line 18, column 15: a duration must be"),
        ("1000", "NaN", "line 18, column 15: a duration must be"),
        ("total: 5", "total: 0", "line 15, column 20: `total` must be a whole number"),
        ("tasks:", "---\ntasks:", "line 13, column 1: a second document"),
    ];
    for (right, wrong, message) in cases {
        assert_starts(&refusal(&YAML.replace(right, wrong)), message);
    }
    let typo = "version: 1\nresources:\n  - type: node\n    cuont: 1\n";
    assert_starts(&refusal(typo), "line 4, column 5: unknown field `cuont`");
    assert_eq!(refusal("{\"version\": 1,\n \"resources\": ["), "line 2, column 15: `[` is never closed");
    assert_eq!(
        refusal("{\"version\": 1\n \"tasks\": []}"),
        "line 2, column 2: expected `,` or a closing bracket"
    );
    assert_starts(&refusal(&JSON.replace("label", "lable")), "line 4, column 34: unknown field `lable`");
    assert_eq!(refusal("# nothing\n"), "line 1, column 1: the jobspec is empty");
}

#[test]
fn a_json_syntax_error_is_shown_where_it_is() {
    let cases = [
        ("{version: 1}", "line 1, column 2: expected a key in double quotes; if this is YAML, put a line"),
        ("# é\n/* é\n é */ {\"a\": b}", "line 3, column 13: expected a value; a string needs double quotes"),
        ("{\"a\": 'b'}", "line 1, column 7: expected a value; a string needs double quotes"),
        ("{\"a\" 1}", "line 1, column 6: expected `:`"),
        ("{/**/ \"a\": 1 /, \"b\": \"/\"}", "line 1, column 14: bad JSON: unexpected token"),
        ("{\"a\": \"C:\\work\"}", "line 1, column 10: this string has a bad escape"),
        ("{\"a\": \"b,\n \"c\": 1}", "line 1, column 10: `\"` is never closed"),
        ("{\"a\": \"b\tc\"}", "line 1, column 9: a string cannot contain a control character"),
        ("{\"a\": 1 /* b}", "line 1, column 1: `{` is never closed"),
        ("{}\n{}", "line 2, column 1: there is more after"),
    ];
    for (text, message) in cases {
        assert_starts(&refusal(text), message);
    }
}

#[test]
fn a_jobspec_that_cannot_run_still_matches() {
    let cases = [
        (
            "cwd: /scratch",
            "dependencies: [{}]",
            "line 19, column 19: `attributes.system.dependencies` is not",
        ),
        ("cwd: /scratch", "files: {script: {}}", "line 19, column 12: `attributes.system.files` is not"),
        ("slot: work", "slot: wrok", "line 14, column 11: tasks have nowhere to run"),
        ("LEVEL", "A=B", "line 21, column 19: the jobspec's variable"),
        ("solve, 1.10, 007, true", "", "line 13, column 5: this task's `command` is empty"),
    ];
    for (right, wrong, message) in cases {
        let text = YAML.replace(right, wrong);
        parse(&text);
        assert_starts(&Jobspec::parse_to_run(text.as_bytes(), &[]).unwrap_err().to_string(), message);
    }
    let text = YAML.replace("cwd: /scratch", "bank: physics\n    queue: debug\n    dependencies: []");
    let (jobspec, warnings) = Jobspec::parse_to_run(text.as_bytes(), &[]).unwrap();
    assert_eq!(jobspec.queue.as_deref(), Some("debug"));
    assert_eq!(
        warnings,
        [crate::text::ParseError { at: Some((19, 5)), message: "`bank` has no effect in berth".into() }]
    );
}

#[test]
fn a_task_may_have_its_own_variables() {
    let with_variables = "{total: 5}\n    attributes: {environment: {LEVEL: null, MODE: a b}}";
    let run = |tasks: &str| {
        let text = YAML.replace("{total: 5}", tasks).replace("job: {name: é}", "");
        Jobspec::parse_to_run(text.as_bytes(), &["bin/other".into()]).unwrap().0
    };
    let alone = run(with_variables);
    assert_eq!(alone.tasks[0].command, ["bin/other"]);
    assert_eq!((&alone.environment["LEVEL"], alone.environment["MODE"].as_deref()), (&None, Some("a b")));

    let two = run(&format!("{with_variables}\n  - {{command: [x], slot: work, count: {{per_slot: 1}}}}"));
    assert_eq!(two.tasks[0].command, ["/usr/bin/env", "-u", "LEVEL", "--", "MODE=a b", "bin/other"]);
    assert_eq!(two.tasks[1].command, ["bin/other"]);
    assert_eq!((two.environment, two.name.as_deref()), (parse(YAML).environment, Some("other")));
}

#[test]
fn limits_refuse_before_the_work_is_done() {
    let doubling = (1..60).map(|n| format!("- &a{n} [*a{m}, *a{m}]\n", m = n - 1)).collect::<String>();
    let deepening = (1..200).map(|n| format!("- &a{n} [*a{}]\n", n - 1)).collect::<String>();
    let constraint = |text: &str| YAML.replace("properties: [fast]", text);
    let cases = [
        (format!("{{\"a\": {}", "[".repeat(100_000)), "nesting may be 128"),
        (format!("{{\"a\": {}{}}}", "[".repeat(128), "]".repeat(128)), "column 134: nesting may be 128"),
        ("[".repeat(100_000), "nesting may be 128"),
        ("- ".repeat(200), "nesting may be 128"),
        (format!("- &a0 x\n{deepening}"), "nesting may be 128"),
        (format!("- &a0 x\n{doubling}"), "may expand to 16 MiB"),
        ("&a [*a]".into(), "inside its own anchor"),
        (format!("// many\n{{\"a\": [{}]}}", "1,".repeat(1_000_000)), "may have 1000000 values"),
        (constraint("hostlist: ['a[1-999999]', 'b[1-999999]']"), "may name 1048576 hosts"),
        (constraint(&format!("properties: [{}]", "a,".repeat(2000))), "may have 1024 terms"),
        (YAML.replace("count: 3", &format!("count: {}", "x".repeat(9999))), "xxx...xxx"),
    ];
    for (text, message) in cases {
        let refusal = refusal(&text);
        assert!(refusal.contains(message), "{refusal}");
    }
    assert!("(".repeat(100_000).parse::<Constraint>().unwrap_err().contains("nesting"));
    assert!(Jobspec::from_shape(&"a/".repeat(100_000), Vec::new()).unwrap_err().message.contains("nesting"));
}

#[test]
fn shapes_expand_to_resources() {
    let cases = [
        ("slot=6/node", "Slot=6@default 0>node=1"),
        ("node=2+{x}/slot{a}/[core=[2,4];gpu=1-3]", "node=2! 0>Slot=1@a 1>core=2 1>gpu=1"),
        ("slot=2,5{a-b,+x}/node{-x}/memory=8{unit:GB}", "Slot=2!@a-b 0>node=1? 1>memory=8GB"),
        (r#"slot{"a/b"} / "odd;type"=2-8:2:*{"exclusive":false}"#, "Slot=1@a/b 0>odd;type=2?"),
        ("[slot{a}/core{};rack/slot{b}/gpu]", "Slot=1@a 0>core=1 rack=1 2>Slot=1@a 3>gpu=1"),
        ("xor_slot{a}/node/slot{b}/core", "XorSlot=1 0>node=1 1>Slot=1@b 2>core=1"),
    ];
    for (text, parts) in cases {
        let jobspec = Jobspec::from_shape(text, vec!["app".into()]).unwrap();
        assert_eq!(outline(&jobspec), parts);
        assert!(parts.contains(&format!("@{} ", jobspec.tasks[0].slot)));
    }
    let errors = [
        ("", "1: expected a type"),
        ("node=2", "1: the shape has no slot"),
        ("slot", "1: slot `default` needs resources"),
        ("slot/core;gpu", "10: siblings need brackets"),
        ("slot/[core;gpu", "6: `[` is never closed"),
        ("slot/[]", "6: the brackets need"),
        ("slot=0/core", "6: a count must be at least 1"),
        ("slot{-x}/core", "6: a slot's braces start with its label"),
        ("[slot{a}/core;slot/gpu]", "15: with several slots each needs a label"),
        ("slot/memory{unti:GB}", "13: unknown field `unti`; did you mean `unit`?"),
    ];
    for (text, message) in errors {
        let refusal = Jobspec::from_shape(text, Vec::new()).unwrap_err().to_string();
        assert_starts(&refusal, &format!("line 1, column {message}"));
    }
}

/// A graph of nodes `n0` to `n3`, with ranks 0 to 3. `n1` and `n3` have the property `odd`, and `n2` and `n3`
/// have `top shelf`.
pub(super) fn four_nodes() -> Graph {
    let node = |id: usize| {
        let properties = [
            json!({}),
            json!({ "odd": "" }),
            json!({ "top shelf": "" }),
            json!({ "odd": "", "top shelf": "" }),
        ];
        let paths = json!({ "containment": format!("/c0/n{id}") });
        let metadata = json!({
            "type": "node", "basename": "n", "id": id, "rank": id, "properties": properties[id], "paths": paths
        });
        json!({ "id": id.to_string(), "metadata": metadata })
    };
    let root = json!({ "type": "cluster", "basename": "c", "id": 0, "paths": { "containment": "/c0" } });
    let nodes: Vec<_> =
        [json!({ "id": "9", "metadata": root })].into_iter().chain((0..4).map(node)).collect();
    let edges: Vec<_> = (0..4).map(|id| json!({ "source": "9", "target": id.to_string() })).collect();
    let text = json!({ "graph": { "nodes": nodes, "edges": edges } }).to_string();
    Graph::new(Inventory::parse(text.as_bytes()).unwrap()).unwrap()
}

/// The ranks of the nodes that meet a constraint, as one digit each.
fn chosen(graph: &Graph, constraint: &Constraint) -> String {
    let hosts = constraint.hosts(graph).unwrap();
    let ranks = (0..4).filter(|&rank| graph.hosts_ranked(rank..=rank).any(|host| hosts.contains(host)));
    ranks.map(|rank| rank.to_string()).collect()
}

#[test]
fn constraints_choose_nodes() {
    let graph = four_nodes();
    let cases: [(Value, &str); 9] = [
        (json!({}), "0123"),
        (json!({ "or": [] }), "0123"),
        (json!({ "not": [] }), ""),
        (json!({ "ranks": [] }), ""),
        (json!({ "ranks": ["2-3", 0, "2"] }), "023"),
        (json!({ "hostlist": ["n[3,1]", "", "n0"] }), "013"),
        (json!({ "properties": ["^odd", "top shelf"] }), "2"),
        (json!({ "not": [{ "properties": ["odd", "top shelf"] }] }), "012"),
        (
            json!({ "and": [{ "or": [{ "ranks": ["0"] }, { "properties": ["odd"] }] }], "ranks": ["0-2"] }),
            "01",
        ),
    ];
    for (constraint, ranks) in cases {
        let jobspec = parse(&YAML.replace("{properties: [fast]}", &constraint.to_string()));
        assert_eq!(chosen(&graph, &jobspec.request.constraint), ranks, "{constraint}");
    }
}

#[test]
fn typed_constraints_choose_nodes() {
    let graph = four_nodes();
    let cases = [
        ("odd 'top shelf'", "3"),
        ("rank:0|odd&rank:2-3", "03"),
        ("(rank:0||odd)&&hosts:n[1-3]", "13"),
        ("not odd and ranks:0-1 or host:'n3'", "03"),
        ("not(odd or -properties:\"top shelf\")", "2"),
        ("'^odd,top shelf'", "2"),
        ("not-odd | order | 'and'", ""),
    ];
    for (text, ranks) in cases {
        assert_eq!(chosen(&graph, &text.parse().unwrap()), ranks, "{text}");
    }
    let errors = [
        ("(a", "1: `(` is never closed"),
        ("a)", "2: `)` closes nothing"),
        ("a 'b", "3: `'` is never closed"),
        ("-(a|b)", "1: `-` negates one term"),
        ("a &&& b", "5: expected a property"),
        ("a or", "5: expected a property"),
        ("a hots:n1", "3: unknown operator `hots`; did you mean `host`?"),
        ("rank:", "1: `rank:` needs a value"),
        ("a!", "1: `a!` is not a valid property"),
    ];
    for (text, message) in errors {
        assert_starts(&text.parse::<Constraint>().unwrap_err(), &format!("line 1, column {message}"));
    }
}
