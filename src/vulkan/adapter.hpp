// What a physical device can do, and how it is opened. Only device.cpp includes this.
#pragma once

#include <optional>
#include <vulkan/vulkan_raii.hpp>

#include "core/text.hpp"
#include "vulkan/device.hpp"
#include "vulkan/settings.hpp"
#include "vulkan/spirv.hpp"

namespace tilewright::vulkan {

// Turns Vulkan's exceptions into the library's.
template <class Call>
decltype(auto) translating_errors(Call call) {
  try {
    return call();
  } catch (const vk::OutOfDeviceMemoryError&) {
    throw std::bad_alloc();
  } catch (const vk::OutOfHostMemoryError&) {
    throw std::bad_alloc();
  } catch (const vk::DeviceLostError&) {
    fail<Error>("vulkan", "the device was lost, and its tensors with it: restart the process");
  } catch (const vk::SystemError& error) {
    fail<Error>("vulkan", error.what());
  }
}

inline bool names(const std::vector<vk::ExtensionProperties>& extensions, std::string_view wanted) {
  return std::ranges::any_of(extensions,
                             [&](const auto& one) { return wanted == one.extensionName.data(); });
}

struct Adapter {
  Adapter(vk::raii::PhysicalDevice device, const Settings& settings)
      : physical(std::move(device)),
        settings_(settings),
        extensions_(physical.enumerateDeviceExtensionProperties()) {
    const vk::PhysicalDeviceProperties basic = physical.getProperties();
    name = basic.deviceName.data();
    if (basic.apiVersion < VK_API_VERSION_1_2) {
      lacks = "Vulkan 1.2";
      return;
    }
    using Type = vk::PhysicalDeviceType;
    rank = basic.deviceType == Type::eDiscreteGpu ? 0 : basic.deviceType == Type::eCpu ? 2 : 1;
    abilities.is_software = basic.deviceType == Type::eCpu;
    shares_memory = (abilities.is_software || basic.deviceType == Type::eIntegratedGpu) &&
                    !settings.forces_staging;
    // A small card has two groups on each of 16 compute units, and an integrated GPU on each of 4.
    const int64_t units = compute_units().value_or(basic.deviceType == Type::eDiscreteGpu ? 16 : 4);
    abilities.pace = {2 * std::max<int64_t>(units, 1),
                      static_cast<int64_t>(kSubmissionWork * settings.work)};
    read_limits(basic.limits);
    find_queue(basic.limits);
    read_features();
    if (settings.float_modes) read_float_modes();
    abilities.arithmetic.rounds_to_nearest = (float_modes.rounds_to_nearest & 32) != 0;
    abilities.arithmetic.has_exact_division = abilities.is_software && settings.exact_division;
    if (settings.matrices) find_matrices();
  }

  vk::raii::Device open() const {
    const float priority = 1;
    const vk::DeviceQueueCreateInfo queue({}, queue_family, 1, &priority);
    vk::PhysicalDeviceVulkan12Features v12;
    v12.setBufferDeviceAddress(VK_TRUE)
        .setScalarBlockLayout(VK_TRUE)
        .setShaderInt8(VK_TRUE)
        .setStorageBuffer8BitAccess(VK_TRUE);
    auto v11 =
        vk::PhysicalDeviceVulkan11Features().setStorageBuffer16BitAccess(VK_TRUE).setPNext(&v12);
    auto all = vk::PhysicalDeviceFeatures2().setPNext(&v11);
    all.features.setShaderInt16(VK_TRUE).setShaderInt64(VK_TRUE).setShaderFloat64(
        abilities.arithmetic.has_float64 ? VK_TRUE : VK_FALSE);
    std::vector<const char*> extensions;
#ifdef VK_KHR_cooperative_matrix
    vk::PhysicalDeviceCooperativeMatrixFeaturesKHR matrices(VK_TRUE);
    if (abilities.matrix_side > 0) {
      v12.setShaderFloat16(VK_TRUE)
          .setVulkanMemoryModel(VK_TRUE)
          .setVulkanMemoryModelDeviceScope(VK_TRUE)
          .setPNext(&matrices);
      extensions = {VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME,
                    VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME};
    }
    vk::PhysicalDeviceSubgroupSizeControlFeatures subgroups(VK_FALSE, VK_TRUE);
    matrices.setPNext(&subgroups);
#endif
    auto atomics =
        vk::PhysicalDeviceShaderAtomicFloatFeaturesEXT().setShaderBufferFloat32AtomicAdd(VK_TRUE);
    if (abilities.has_float_atomics) {
      all.setPNext(&atomics.setPNext(all.pNext));
      extensions.push_back(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME);
    }
    // A device that has it must be opened with it. None of what it withholds is for computing.
    constexpr const char* kSubset = "VK_KHR_portability_subset";
    if (has(kSubset)) extensions.push_back(kSubset);
    return {physical, vk::DeviceCreateInfo()
                          .setQueueCreateInfos(queue)
                          .setPEnabledExtensionNames(extensions)
                          .setPNext(&all)};
  }

  vk::raii::PhysicalDevice physical;
  std::string name;
  std::string lacks;  // Why it cannot be used, if so.
  int rank = 0;       // The lowest comes first.
  Abilities abilities;
  FloatModes float_modes{};
  bool shares_memory = false;
  std::uint32_t queue_family = 0;
  double tick_seconds = 0;  // Zero if it has no timestamps.
  std::uint64_t tick_mask = 0;
  int64_t largest_buffer = 0;
  int64_t most_buffers = 0;

 private:
  void require(bool has_it, std::string_view what) {
    if (!has_it) lacks = what;
  }

  bool has(std::string_view extension) const { return names(extensions_, extension); }

  template <class Part>
  Part properties() const {
    return physical.getProperties2<vk::PhysicalDeviceProperties2, Part>().template get<Part>();
  }

  template <class Part>
  Part features() const {
    return physical.getFeatures2<vk::PhysicalDeviceFeatures2, Part>().template get<Part>();
  }

  // Only some vendors tell.
  std::optional<int64_t> compute_units() const {
    if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME))
      return properties<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>().shaderSMCount;
    if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME))
      return properties<vk::PhysicalDeviceShaderCoreProperties2AMD>().activeComputeUnitCount;
    return std::nullopt;
  }

  void read_limits(const vk::PhysicalDeviceLimits& limits) {
    const auto v11 = properties<vk::PhysicalDeviceVulkan11Properties>();
    subgroup_size_ = v11.subgroupSize;
    require(bool{v11.subgroupSupportedOperations & vk::SubgroupFeatureFlagBits::eArithmetic},
            "subgroup arithmetic");
    auto largest = std::min<vk::DeviceSize>(v11.maxMemoryAllocationSize, INT64_MAX);
    if (has(VK_KHR_MAINTENANCE_4_EXTENSION_NAME))
      largest =
          std::min(largest, properties<vk::PhysicalDeviceMaintenance4Properties>().maxBufferSize);
    // Of every other limit, no more than the specification's minimum is ever used.
    largest_buffer = settings_.limits ? static_cast<int64_t>(largest) : 1 << 30;
    most_buffers = settings_.limits ? limits.maxMemoryAllocationCount : 4096;
    abilities.shared_bytes = settings_.limits ? limits.maxComputeSharedMemorySize : 16 << 10;
  }

  void find_queue(const vk::PhysicalDeviceLimits& limits) {
    const auto families = physical.getQueueFamilyProperties();
    const auto found = std::ranges::find_if(families, [](const auto& family) {
      return bool{family.queueFlags & vk::QueueFlagBits::eCompute};
    });
    require(found != families.end(), "a compute queue");
    queue_family = static_cast<std::uint32_t>(found - families.begin());
    if (found == families.end() || found->timestampValidBits == 0 || !settings_.timestamps) return;
    tick_seconds = limits.timestampPeriod * 1e-9;
    tick_mask = UINT64_MAX >> (64 - found->timestampValidBits);
  }

  // Some devices give a mode to floats of several widths together, or to none of them.
  void read_float_modes() {
    using Independence = vk::ShaderFloatControlsIndependence;
    const Widths present = 16 | 32 | (abilities.arithmetic.has_float64 ? 64 : 0);
    const auto widths = [present](Independence independence, Widths has_16, Widths has_32,
                                  Widths has_64) {
      const Widths offered = (16 * has_16 | 32 * has_32 | 64 * has_64) & present;
      if (independence == Independence::eAll || offered == present) return offered;
      return independence == Independence::eNone ? 0 : offered & 32;
    };
    const auto v12 = properties<vk::PhysicalDeviceVulkan12Properties>();
    float_modes = {widths(Independence::eAll, v12.shaderSignedZeroInfNanPreserveFloat16,
                          v12.shaderSignedZeroInfNanPreserveFloat32,
                          v12.shaderSignedZeroInfNanPreserveFloat64),
                   widths(v12.denormBehaviorIndependence, v12.shaderDenormPreserveFloat16,
                          v12.shaderDenormPreserveFloat32, v12.shaderDenormPreserveFloat64),
                   widths(v12.roundingModeIndependence, v12.shaderRoundingModeRTEFloat16,
                          v12.shaderRoundingModeRTEFloat32, v12.shaderRoundingModeRTEFloat64)};
  }

  void read_features() {
    const vk::PhysicalDeviceFeatures v10 = physical.getFeatures();
    const auto v12 = features<vk::PhysicalDeviceVulkan12Features>();
    require(v12.bufferDeviceAddress != 0 && v12.scalarBlockLayout != 0, "device addresses");
    require(v12.shaderInt8 != 0 && v10.shaderInt16 != 0 && v10.shaderInt64 != 0,
            "8, 16 and 64-bit integers");
    require(v12.storageBuffer8BitAccess != 0 &&
                features<vk::PhysicalDeviceVulkan11Features>().storageBuffer16BitAccess != 0,
            "8 and 16-bit storage");
    abilities.arithmetic.has_float64 = settings_.float64 && v10.shaderFloat64 != 0;
    abilities.has_float_atomics =
        settings_.float_atomics && has(VK_EXT_SHADER_ATOMIC_FLOAT_EXTENSION_NAME) &&
        features<vk::PhysicalDeviceShaderAtomicFloatFeaturesEXT>().shaderBufferFloat32AtomicAdd !=
            0;
    can_hold_matrices_ = v12.shaderFloat16 != 0 && v12.vulkanMemoryModel != 0 &&
                         v12.vulkanMemoryModelDeviceScope != 0 &&
                         // Lavapipe offers them at other subgroup sizes too, and then crashes.
                         (!abilities.is_software || subgroup_size_ == 8);
  }

  void find_matrices() {
#ifdef VK_KHR_cooperative_matrix
    if (!can_hold_matrices_ || !has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) ||
        !has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME) || !has_shader("prefill_matrices")) {
      return;
    }
    if (features<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperativeMatrix == 0) return;
    using Type = vk::ComponentTypeKHR;
    for (const auto& shape : physical.getCooperativeMatrixPropertiesKHR()) {
      const bool is_square = shape.MSize == shape.NSize && shape.MSize == shape.KSize;
      if (is_square && (shape.MSize == 8 || shape.MSize == 16) &&
          shape.scope == vk::ScopeKHR::eSubgroup && shape.AType == Type::eFloat16 &&
          shape.BType == Type::eFloat16 && shape.CType == Type::eFloat32 &&
          shape.ResultType == Type::eFloat32) {
        abilities.matrix_side = std::max(abilities.matrix_side, static_cast<int>(shape.MSize));
      }
    }
#endif
  }

  Settings settings_;
  std::vector<vk::ExtensionProperties> extensions_;
  std::uint32_t subgroup_size_ = 0;
  bool can_hold_matrices_ = false;
};

}  // namespace tilewright::vulkan
