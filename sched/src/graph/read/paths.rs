//! The paths that a JGF document lists.

use serde_json::Value;

use crate::graph::Inventory;
use crate::text::ParseError;

impl Inventory {
    /// The paths of the vertices in a JGF document that describes part of a machine.
    pub(crate) fn paths_in(text: &str) -> Result<Vec<String>, ParseError> {
        let document: Value = serde_json::from_str(text)?;
        let nodes = document.get("scheduling").unwrap_or(&document)["graph"]["nodes"].as_array();
        let nodes = nodes.ok_or_else(|| "there is no `graph.nodes` list; expected JGF".to_owned())?;
        let paths = nodes.iter().filter_map(|node| node["metadata"]["paths"]["containment"].as_str());
        Ok(paths.map(str::to_owned).collect())
    }
}
