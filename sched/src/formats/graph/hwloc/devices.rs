//! Finds the disks and GPUs among the operating system's devices in an hwloc file.

use std::collections::BTreeMap;

use super::named_by_type;
use super::topology::{Device, Object, Topology, Type, info};
use crate::formats::graph::builder::VertexInfo;
use crate::formats::graph::{host_number, whole_number};

fn name<'a>(object: &Object<'a>) -> &'a str {
    object.element.attribute("name").unwrap_or_default()
}

/// The resource that Fluxion makes of a device, with its id, or `None` if Fluxion ignores the device. A card
/// that several drivers list becomes several GPUs.
pub(super) fn resource(topology: &Topology<'_>, object: &Object<'_>) -> Option<(VertexInfo, i64)> {
    let name = name(object);
    match topology.device(object.element)? {
        Device::Disk => {
            let kilobytes = whole_number(info(object.element, "Size")?.trim_end_matches("KiB"))?;
            let size = u64::try_from(kilobytes).ok()? / 1_000_000;
            let device = info(object.element, "LinuxDeviceID").unwrap_or("-1");
            let properties = vec![("LinuxDeviceID".into(), device.into())];
            Some((VertexInfo { size, properties, ..named_by_type("storage") }, object.index))
        }
        Device::Display if !name.starts_with("rsmi") => None,
        Device::Display | Device::Coprocessor => {
            // Take the id from a name such as `cuda1`, `rsmi1` or `opencl0d1`, because a job's GPU runtime
            // uses that number.
            let named = ["cuda", "rsmi", "opencl"].iter().any(|driver| name.starts_with(driver));
            let id = if named { host_number(name) } else { None };
            Some((named_by_type("gpu"), id.unwrap_or(object.index)))
        }
        Device::Dma => None,
    }
}

/// Numbers the GPU cards in order of PCI address, as an agent does. The result maps the XML node id of each
/// card's first device to the card's number.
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
            // A device with no PCI address counts as a separate card, keyed by its XML node id.
            cards.entry(address.ok_or(id)).or_insert(id);
        }
    }
    cards.into_values().zip(0..).collect()
}
