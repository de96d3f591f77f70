//! This machine's GPUs, as their drivers list them, and the variables that show a job its own.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::makedev;

const NVIDIA_MAJOR: u32 = 195;
const RENDER_MAJOR: u32 = 226;

/// The `gfx_target_version` of the graphics in AMD's desktop and laptop processors, which ROCm does not support.
const INTEGRATED: [u64; 12] =
    [80001, 90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Gpus {
    /// In the order in which their runtime numbers them.
    devices: Vec<Device>,
    is_amd: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Device {
    /// `None` if its configured file is not a character device.
    number: Option<u64>,
    /// Integrated graphics are not.
    is_granted: bool,
}

impl Gpus {
    /// Those whose files exist.
    pub(super) fn named(paths: &[PathBuf]) -> Self {
        let files = Vec::from_iter(paths.iter().filter_map(|path| path.metadata().ok()));
        let device = |file: &fs::Metadata| Device {
            number: file.file_type().is_char_device().then(|| file.rdev()),
            is_granted: true,
        };
        let is_amd = paths.iter().any(|path| path.starts_with("/dev/dri"));
        Self { devices: files.iter().map(device).collect(), is_amd }
    }

    /// `root` is `/`, but for a test.
    pub(super) fn find(root: &Path) -> Self {
        let nvidia = nvidia(root);
        if !nvidia.is_empty() {
            return Self { devices: nvidia, is_amd: false };
        }
        let devices = amd(root);
        Self { is_amd: !devices.is_empty(), devices }
    }

    /// The runtime's number of each that jobs may be granted.
    fn granted(&self) -> Vec<usize> {
        (0..self.devices.len()).filter(|&index| self.devices[index].is_granted).collect()
    }

    pub(super) fn count(&self) -> u32 {
        self.granted().len() as u32
    }

    /// The devices that a job with these GPUs must not open.
    pub(super) fn barred(&self, held: &[u32]) -> Vec<u64> {
        let granted = self.granted();
        let is_held = |index| held.iter().any(|&gpu| granted.get(gpu as usize) == Some(&index));
        let others = self.devices.iter().enumerate().filter(|&(index, _)| !is_held(index));
        others.filter_map(|(_, device)| device.number).collect()
    }

    /// A driver numbers only the GPUs that a process can open. On AMD, CUDA's variable picks among what ROCm's leaves.
    pub(super) fn variables(&self, held: &[u32], is_fenced: bool) -> Vec<(&'static str, String)> {
        let granted = self.granted();
        let list = |numbers: Vec<usize>| Vec::from_iter(numbers.iter().map(usize::to_string)).join(",");
        let from_zero = list((0..held.len()).collect());
        let number = |&gpu: &u32| granted.get(gpu as usize).copied().unwrap_or(gpu as usize);
        let own = if is_fenced { from_zero.clone() } else { list(held.iter().map(number).collect()) };
        if self.is_amd {
            return vec![("ROCR_VISIBLE_DEVICES", own), ("CUDA_VISIBLE_DEVICES", from_zero)];
        }
        // By default CUDA numbers the fastest first.
        vec![("CUDA_VISIBLE_DEVICES", own), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())]
    }
}

/// Whether some NVIDIA GPU is split by MIG.
pub(super) fn has_mig_instances(root: &Path) -> bool {
    let gpus = numbered(&root.join("proc/driver/nvidia/capabilities"), "gpu");
    gpus.values().any(|gpu| !numbered(&gpu.join("mig"), "gi").is_empty())
}

/// The files whose names are a stem and a number, in order.
fn numbered(dir: &Path, stem: &str) -> BTreeMap<u32, PathBuf> {
    let number = |file: &fs::DirEntry| file.file_name().to_str()?.strip_prefix(stem)?.parse().ok();
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.filter_map(|file| Some((number(&file)?, file.path()))).collect()
}

/// The number after a key at the start of a line.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// By PCI address. The driver lists them even before anything has made their files in /dev.
fn nvidia(root: &Path) -> Vec<Device> {
    let listed = fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten();
    let minor = |gpu: &Path| field(&fs::read_to_string(gpu.join("information")).ok()?, "Device Minor:");
    let minors = BTreeMap::from_iter(listed.filter_map(|gpu| Some((gpu.file_name(), minor(&gpu.path())?))));
    if minors.is_empty() {
        return Gpus::named(&Vec::from_iter(numbered(&root.join("dev"), "nvidia").into_values())).devices;
    }
    let device = |minor| Device { number: Some(makedev(NVIDIA_MAJOR, minor as u32)), is_granted: true };
    minors.into_values().map(device).collect()
}

/// As ROCm does, from the topology of the kernel's compute driver. That lists each partition of a GPU.
fn amd(root: &Path) -> Vec<Device> {
    let device = |node: PathBuf| {
        let properties = fs::read_to_string(node.join("properties")).ok()?;
        field(&properties, "simd_count ").filter(|&count| count > 0)?;
        let minor = field(&properties, "drm_render_minor ")?;
        let is_integrated =
            field(&properties, "gfx_target_version ").is_some_and(|own| INTEGRATED.contains(&own));
        Some(Device { number: Some(makedev(RENDER_MAJOR, minor as u32)), is_granted: !is_integrated })
    };
    numbered(&root.join("sys/class/kfd/kfd/topology/nodes"), "").into_values().filter_map(device).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    #[test]
    fn nvidia_gpus_go_by_pci_address_even_without_device_files() {
        let root = machine(&[
            ("proc/driver/nvidia/gpus/0000:af:00.0/information", "Model: \t A100\nDevice Minor: \t 0\n"),
            ("proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: \t A100\nDevice Minor: \t 1\n"),
            ("proc/driver/nvidia/capabilities/gpu0/mig/gi3/access", ""),
        ]);
        let gpus = Gpus::find(root.path());
        assert_eq!(gpus.count(), 2);
        assert_eq!(gpus.barred(&[0]), [makedev(195, 0)]);
        let expected = [("CUDA_VISIBLE_DEVICES", "1".into()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())];
        assert_eq!(gpus.variables(&[1], false), expected);
        assert!(has_mig_instances(root.path()));
    }

    #[test]
    fn amd_gpus_leave_out_integrated_graphics_and_are_filtered_once() {
        let node = |simds, minor, target| {
            format!("simd_count {simds}\ngfx_target_version {target}\ndrm_render_minor {minor}\n")
        };
        let root = machine(&[
            ("sys/class/kfd/kfd/topology/nodes/0/properties", &node(0, 0, 0)),
            ("sys/class/kfd/kfd/topology/nodes/1/properties", &node(4, 128, 100306)),
            ("sys/class/kfd/kfd/topology/nodes/2/properties", &node(152, 129, 90402)),
            ("sys/class/kfd/kfd/topology/nodes/10/properties", &node(152, 130, 90402)),
        ]);
        let gpus = Gpus::find(root.path());
        assert_eq!(gpus.count(), 2);
        assert_eq!(gpus.barred(&[1]), [makedev(226, 128), makedev(226, 129)]);
        let expected = [("ROCR_VISIBLE_DEVICES", "2".into()), ("CUDA_VISIBLE_DEVICES", "0".into())];
        assert_eq!(gpus.variables(&[1], false), expected);
    }
}
