//! The disks and GPUs among the devices of an hwloc file.

use std::collections::BTreeMap;

use super::plain;
use super::topology::{Device, Object, Topology, Type, info};
use crate::formats::graph::builder::VertexInfo;
use crate::formats::graph::{host_number, whole_number};

fn name<'a>(object: &Object<'a>) -> &'a str {
    object.element.attribute("name").unwrap_or_default()
}

/// What a device is to Fluxion, which takes each driver's entry for a GPU.
pub(super) fn resource(topology: &Topology<'_>, object: &Object<'_>) -> Option<(VertexInfo, i64)> {
    let name = name(object);
    match topology.device(object.element)? {
        Device::Disk => {
            let kilobytes = whole_number(info(object.element, "Size")?.trim_end_matches("KiB"))?;
            let size = u64::try_from(kilobytes).ok()? / 1_000_000;
            let device = info(object.element, "LinuxDeviceID").unwrap_or("-1");
            let properties = vec![("LinuxDeviceID".into(), device.into())];
            Some((VertexInfo { size, properties, ..plain("storage") }, object.index))
        }
        Device::Display if !name.starts_with("rsmi") => None,
        Device::Display | Device::Coprocessor => {
            // The number in `cuda1`, `rsmi1` or `opencl0d1` is the one that a job's runtime knows.
            let named = ["cuda", "rsmi", "opencl"].iter().any(|driver| name.starts_with(driver));
            Some((plain("gpu"), host_number(name).filter(|_| named).unwrap_or(object.index)))
        }
        Device::Dma => None,
    }
}

/// Numbers the cards by PCI address, as an agent does. The key is the XML id of the one device that stands for each.
pub(super) fn number_cards(topology: &Topology<'_>) -> BTreeMap<u32, i64> {
    let mut cards = BTreeMap::new();
    for object in topology.objects.iter().filter(|object| object.kind == Type::Device) {
        let computes = match topology.device(object.element) {
            Some(Device::Coprocessor) => true,
            Some(Device::Display) => ["nvml", "rsmi"].iter().any(|driver| name(object).starts_with(driver)),
            _ => false,
        };
        let id = object.element.id().get();
        let address = object.element.parent_element().and_then(|slot| slot.attribute("pci_busid"));
        if computes {
            // A device outside any slot is a card by itself.
            cards.entry(address.ok_or(id)).or_insert(id);
        }
    }
    cards.into_values().zip(0..).collect()
}
