#pragma once

#include <filesystem>
#include <optional>

namespace tilewright::cpu {

// The whole CPUs that the tightest quota on this process's cgroup or its ancestors allows, for
// cgroup v1 or v2. `root` is where /proc and /sys are found.
std::optional<int> cgroup_cpu_limit(const std::filesystem::path& root = "/");

// The CPUs in the affinity mask, capped by that limit.
int usable_cpu_count();

}  // namespace tilewright::cpu
