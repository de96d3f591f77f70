//! Finds this host's GPUs as their drivers list them, and works out the devices and environment variables
//! that restrict a job to the GPUs it was granted.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::makedev;

/// The major number of NVIDIA's GPU devices.
const NVIDIA_MAJOR: u32 = 195;
/// The major number of the render devices in `/dev/dri`, which AMD's GPUs use.
const RENDER_MAJOR: u32 = 226;

/// The `gfx_target_version` values of the graphics built into AMD's desktop and laptop processors, which ROCm
/// does not support.
const INTEGRATED: [u64; 12] =
    [80001, 90002, 90009, 90012, 100303, 100305, 100306, 100307, 110003, 110500, 110502, 110503];

/// The GPUs of one host, which are all NVIDIA's or all AMD's.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Gpus {
    /// In the order in which CUDA or ROCm numbers them.
    devices: Vec<Device>,
    is_amd: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Device {
    /// The device number, or `None` if the configured file is not a character device.
    number: Option<u64>,
    /// Whether jobs may be granted this GPU. It is false for integrated graphics.
    is_grantable: bool,
}

impl Gpus {
    /// The GPUs with these device files. Files that do not exist are left out.
    pub(super) fn from_files(paths: &[PathBuf]) -> Self {
        let files = Vec::from_iter(paths.iter().filter_map(|path| path.metadata().ok()));
        let device = |file: &fs::Metadata| Device {
            number: file.file_type().is_char_device().then(|| file.rdev()),
            is_grantable: true,
        };
        let is_amd = paths.iter().any(|path| path.starts_with("/dev/dri"));
        Self { devices: files.iter().map(device).collect(), is_amd }
    }

    /// Finds the NVIDIA GPUs or, if there are none, the AMD GPUs. `root` is `/` except in tests.
    pub(super) fn find(root: &Path) -> Self {
        let nvidia = nvidia(root);
        if !nvidia.is_empty() {
            return Self { devices: nvidia, is_amd: false };
        }
        let devices = amd(root);
        Self { is_amd: !devices.is_empty(), devices }
    }

    /// The CUDA or ROCm number of each GPU that jobs may be granted. A grant names GPUs by their index in
    /// this list.
    fn grantable(&self) -> Vec<usize> {
        (0..self.devices.len()).filter(|&index| self.devices[index].is_grantable).collect()
    }

    /// The number of GPUs that jobs may be granted.
    pub(super) fn count(&self) -> u32 {
        self.grantable().len() as u32
    }

    /// The device numbers that a job which was granted these GPUs must not open.
    pub(super) fn denied_devices(&self, granted: &[u32]) -> Vec<u64> {
        let grantable = self.grantable();
        let is_granted = |index| granted.iter().any(|&gpu| grantable.get(gpu as usize) == Some(&index));
        let others = self.devices.iter().enumerate().filter(|&(index, _)| !is_granted(index));
        others.filter_map(|(_, device)| device.number).collect()
    }

    /// The variables that make a job see only the GPUs it was granted.
    ///
    /// A driver numbers only the GPUs that a process can open, so if the job's cgroup denies it the others,
    /// its GPUs are numbered from 0.
    pub(super) fn variables(&self, granted: &[u32], are_others_denied: bool) -> Vec<(&'static str, String)> {
        let grantable = self.grantable();
        let list = |numbers: Vec<usize>| Vec::from_iter(numbers.iter().map(usize::to_string)).join(",");
        let from_zero = list((0..granted.len()).collect());
        let number = |&gpu: &u32| grantable.get(gpu as usize).copied().unwrap_or(gpu as usize);
        let visible =
            if are_others_denied { from_zero.clone() } else { list(granted.iter().map(number).collect()) };
        if self.is_amd {
            // On AMD, CUDA's variable selects among the GPUs that ROCm's variable leaves visible.
            return vec![("ROCR_VISIBLE_DEVICES", visible), ("CUDA_VISIBLE_DEVICES", from_zero)];
        }
        // By default CUDA numbers the fastest GPU first, whereas `devices` is in PCI order.
        vec![("CUDA_VISIBLE_DEVICES", visible), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())]
    }
}

/// Whether any NVIDIA GPU is split into Multi-Instance GPU (MIG) instances.
pub(super) fn has_mig_instances(root: &Path) -> bool {
    let gpus = numbered(&root.join("proc/driver/nvidia/capabilities"), "gpu");
    gpus.values().any(|gpu| !numbered(&gpu.join("mig"), "gi").is_empty())
}

/// The entries of `dir` whose names are `stem` followed by a number, keyed by that number.
fn numbered(dir: &Path, stem: &str) -> BTreeMap<u32, PathBuf> {
    let number = |file: &fs::DirEntry| file.file_name().to_str()?.strip_prefix(stem)?.parse().ok();
    let files = fs::read_dir(dir).into_iter().flatten().flatten();
    files.filter_map(|file| Some((number(&file)?, file.path()))).collect()
}

/// Finds the line of `text` that starts with `key`, and parses the rest of that line as a number.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.trim().parse().ok())
}

/// The NVIDIA GPUs in order of PCI address. The driver lists them even before their files in `/dev` exist. If
/// it lists none, the files `/dev/nvidiaN` are used.
fn nvidia(root: &Path) -> Vec<Device> {
    let listed = fs::read_dir(root.join("proc/driver/nvidia/gpus")).into_iter().flatten().flatten();
    let minor = |gpu: &Path| field(&fs::read_to_string(gpu.join("information")).ok()?, "Device Minor:");
    let minors = BTreeMap::from_iter(listed.filter_map(|gpu| Some((gpu.file_name(), minor(&gpu.path())?))));
    if minors.is_empty() {
        let device_files = Vec::from_iter(numbered(&root.join("dev"), "nvidia").into_values());
        return Gpus::from_files(&device_files).devices;
    }
    let device = |minor| Device { number: Some(makedev(NVIDIA_MAJOR, minor as u32)), is_grantable: true };
    minors.into_values().map(device).collect()
}

/// The AMD GPUs, found as ROCm finds them: in the topology of the kernel's compute driver. Each partition of
/// a GPU is listed there as a GPU.
fn amd(root: &Path) -> Vec<Device> {
    let device = |node: PathBuf| {
        let properties = fs::read_to_string(node.join("properties")).ok()?;
        // The topology lists CPUs too, with no SIMD units.
        if field(&properties, "simd_count ")? == 0 {
            return None;
        }
        let minor = field(&properties, "drm_render_minor ")?;
        let target = field(&properties, "gfx_target_version ");
        let is_integrated = target.is_some_and(|target| INTEGRATED.contains(&target));
        Some(Device { number: Some(makedev(RENDER_MAJOR, minor as u32)), is_grantable: !is_integrated })
    };
    numbered(&root.join("sys/class/kfd/kfd/topology/nodes"), "").into_values().filter_map(device).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A temporary directory with these files, which stands in for a host's `/`.
    fn fake_root(files: &[(&str, &str)]) -> tempfile::TempDir {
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
        let root = fake_root(&[
            ("proc/driver/nvidia/gpus/0000:af:00.0/information", "Model: \t A100\nDevice Minor: \t 0\n"),
            ("proc/driver/nvidia/gpus/0000:3b:00.0/information", "Model: \t A100\nDevice Minor: \t 1\n"),
            ("proc/driver/nvidia/capabilities/gpu0/mig/gi3/access", ""),
        ]);
        let gpus = Gpus::find(root.path());
        assert_eq!(gpus.count(), 2);
        assert_eq!(gpus.denied_devices(&[0]), [makedev(195, 0)]);
        let expected = [("CUDA_VISIBLE_DEVICES", "1".into()), ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into())];
        assert_eq!(gpus.variables(&[1], false), expected);
        assert!(has_mig_instances(root.path()));
    }

    #[test]
    fn amd_gpus_leave_out_integrated_graphics_and_are_filtered_once() {
        let node = |simds, minor, target| {
            format!("simd_count {simds}\ngfx_target_version {target}\ndrm_render_minor {minor}\n")
        };
        let root = fake_root(&[
            ("sys/class/kfd/kfd/topology/nodes/0/properties", &node(0, 0, 0)),
            ("sys/class/kfd/kfd/topology/nodes/1/properties", &node(4, 128, 100306)),
            ("sys/class/kfd/kfd/topology/nodes/2/properties", &node(152, 129, 90402)),
            ("sys/class/kfd/kfd/topology/nodes/10/properties", &node(152, 130, 90402)),
        ]);
        let gpus = Gpus::find(root.path());
        assert_eq!(gpus.count(), 2);
        assert_eq!(gpus.denied_devices(&[1]), [makedev(226, 128), makedev(226, 129)]);
        let expected = [("ROCR_VISIBLE_DEVICES", "2".into()), ("CUDA_VISIBLE_DEVICES", "0".into())];
        assert_eq!(gpus.variables(&[1], false), expected);
    }
}
