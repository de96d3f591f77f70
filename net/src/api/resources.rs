//! The calls that list resources, nodes, quarantined SSD shares and foreign use.

use berth_sched::formats::write::Drawing;
use serde::{Deserialize, Serialize};

use super::view;
use crate::Role::{Admin, Simulator, User};
use crate::call;

#[derive(Debug, Serialize, Deserialize)]
pub struct Draw(pub Drawing);

call!(Draw, "draw" -> String, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListResources;

call!(ListResources, "resources" -> view::Resources, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListNodes;

call!(ListNodes, "nodes" -> Vec<view::Node>, by Admin | Simulator | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct ListQuarantine;

call!(ListQuarantine, "quarantine" -> Vec<view::Quarantined>, by Admin | User(_));

/// One page in order of key. An empty page is the last.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListForeign {
    pub after: Option<String>,
}

call!(ListForeign, "foreign" -> Vec<view::Foreign>, by Admin | User(_));
