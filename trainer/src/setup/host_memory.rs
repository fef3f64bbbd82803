//! Finds how much more of the host's memory this process may take.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System, UpdateKind};

/// Returns the least that the machine, a control group or a Slurm job has left. Other processes
/// under the same limit, such as a job's other ranks, count against it.
pub fn free_bytes() -> u64 {
    let mut system = System::new();
    system.refresh_memory();
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let groups = control_groups(Path::new("/sys/fs/cgroup"), &memberships);
    // Where a control group enforces Slurm's limit, its count is the one that can end the job.
    let in_job = SlurmLimit::read(|name| std::env::var(name).ok())
        .filter(|job| groups.iter().all(|group| group.limit > job.bytes))
        .map(|job| job.bytes.saturating_sub(job.used(&mut system)));
    let in_groups = groups.iter().map(|group| group.limit.saturating_sub(group.used));
    in_groups.chain(in_job).fold(system.available_memory(), u64::min)
}

#[derive(Debug, PartialEq)]
struct ControlGroup {
    limit: u64,
    /// This includes the groups below, and leaves out the file cache, which would give way.
    used: u64,
}

/// Returns those of this process's control groups and their ancestors that have a limit. sysinfo
/// would not do: it holds an ancestor's limit against the pages of the innermost group alone.
fn control_groups(mount: &Path, memberships: &str) -> Vec<ControlGroup> {
    let mut groups = Vec::new();
    for line in memberships.lines() {
        let (root, path, limit_file, counts) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (mount.to_owned(), path, "memory.max", ["anon", "shmem"]),
            [_, controllers, path] if controllers.split(',').any(|name| name == "memory") => {
                (mount.join("memory"), path, "memory.limit_in_bytes", ["total_rss", "total_shmem"])
            }
            _ => continue,
        };
        let read = |group: &Path| {
            let text = |file| fs::read_to_string(root.join(group).join(file)).ok();
            let (limit, statistics) =
                (text(limit_file)?.trim().parse().ok()?, text("memory.stat")?);
            let pairs = statistics.lines().filter_map(|line| line.split_once(' '));
            let counted = pairs.filter(|(name, _)| counts.contains(name));
            let used = counted.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum();
            Some(ControlGroup { limit, used })
        };
        // A container may have its own group mounted as the root, and then lacks the folders between.
        groups.extend(Path::new(path.trim_start_matches('/')).ancestors().filter_map(read));
    }
    groups
}

/// Slurm tells a job of its memory on this node also where no control group holds it to that.
#[derive(Debug, PartialEq)]
struct SlurmLimit {
    bytes: u64,
    /// The processes that share the limit have all of these in their environment.
    marks: Vec<OsString>,
}

impl SlurmLimit {
    fn read(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        // A size of zero asks for all of the node's memory.
        let number = |name| variable(name)?.parse::<u64>().ok().filter(|&number| number > 0);
        let product = |each, count| number(each)?.checked_mul(number(count)?);
        let mark = |name| Some(OsString::from(format!("{name}={}", variable(name)?)));
        let mut marks = vec![mark("SLURM_JOB_ID")?];
        let mebibytes = number("SLURM_MEM_PER_NODE").or_else(|| {
            // These count the CPUs and GPUs of one step.
            marks.extend(mark("SLURM_STEP_ID"));
            product("SLURM_MEM_PER_GPU", "SLURM_GPUS_ON_NODE")
                .or_else(|| product("SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE"))
        })?;
        Some(Self { bytes: mebibytes.checked_mul(1 << 20)?, marks })
    }

    /// Adds up resident sizes, as Slurm does when it polls for a job that is over its limit.
    fn used(&self, system: &mut System) -> u64 {
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
        let wanted = wanted.with_environ(UpdateKind::Always);
        system.refresh_processes_specifics(ProcessesToUpdate::All, true, wanted);
        let shares = |it: &&Process| self.marks.iter().all(|mark| it.environ().contains(mark));
        system.processes().values().filter(shares).map(Process::memory).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns each limit and its use, among groups that are given as a folder, a limit and statistics.
    fn found(memberships: &str, limit_file: &str, groups: &[[&str; 3]]) -> Vec<[u64; 2]> {
        let mount = tempfile::tempdir().unwrap();
        for [folder, limit, statistics] in groups {
            let folder = mount.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(limit_file), format!("{limit}\n")).unwrap();
            fs::write(folder.join("memory.stat"), statistics).unwrap();
        }
        control_groups(mount.path(), memberships).iter().map(|it| [it.limit, it.used]).collect()
    }

    #[test]
    fn each_ancestor_of_version_2_counts_all_below_it_but_for_the_file_cache() {
        let groups = [
            ["job", "1000", "anon 700\nfile 250\nshmem 50\nanon_thp 600\n"],
            ["job/step", "900", "anon 300\nfile 200\nshmem 0\n"],
            ["job/step/task", "max", "anon 100\nfile 200\nshmem 0\n"],
            ["other", "10", "anon 5\n"],
        ];
        assert_eq!(found("0::/job/step/task\n", "memory.max", &groups), [[900, 300], [1000, 750]]);
    }

    #[test]
    fn version_1_is_found_beside_version_2_and_at_the_root_of_a_container() {
        let statistics = "rss 1\ntotal_cache 400\ntotal_rss 500\ntotal_shmem 20\n";
        let groups = [["memory", "2000", statistics], ["memory/job", "1000", statistics]];
        let found = |memberships| found(memberships, "memory.limit_in_bytes", &groups);
        assert_eq!(found("0::/\n5:cpu:/other\n4:memory:/job\n"), [[1000, 520], [2000, 520]]);
        assert_eq!(found("5:cpu:/job\n4:blkio,memory:/docker/1f\n"), [[2000, 520]]);
    }

    #[test]
    fn slurm_gives_a_limit_for_a_node_or_for_the_cpus_or_gpus_of_a_step() {
        let step = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_CPUS_ON_NODE=4 SLURM_GPUS_ON_NODE=2";
        for (variables, expected) in [
            (format!("{step} SLURM_MEM_PER_NODE=100"), Some((100, 1))),
            (format!("{step} SLURM_MEM_PER_CPU=100"), Some((400, 2))),
            (format!("{step} SLURM_MEM_PER_GPU=100"), Some((200, 2))),
            (format!("{step} SLURM_MEM_PER_NODE=0"), None),
            (step.to_owned(), None),
            ("SLURM_MEM_PER_NODE=100".to_owned(), None),
        ] {
            let limit = SlurmLimit::read(|name| {
                let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
            });
            assert_eq!(limit.map(|it| (it.bytes >> 20, it.marks.len())), expected, "{variables}");
        }
    }
}
