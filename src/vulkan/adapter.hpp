// What a physical device can do, and how it is opened. Only device.cpp includes this.
#pragma once

#include <optional>
#include <vulkan/vulkan_raii.hpp>

#include "core/text.hpp"
#include "vulkan/device.hpp"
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

struct Adapter {
  explicit Adapter(vk::raii::PhysicalDevice device) : physical(std::move(device)) {
    const vk::PhysicalDeviceProperties basic = physical.getProperties();
    name = basic.deviceName.data();
    if (basic.apiVersion < VK_API_VERSION_1_2) {
      lacks = "Vulkan 1.2";
      return;
    }
    using Type = vk::PhysicalDeviceType;
    rank = basic.deviceType == Type::eDiscreteGpu ? 0 : basic.deviceType == Type::eCpu ? 2 : 1;
    abilities.is_software = basic.deviceType == Type::eCpu;
    // The variable lets tests reach the path of a discrete card.
    shares_memory = (abilities.is_software || basic.deviceType == Type::eIntegratedGpu) &&
                    std::getenv("TILEWRIGHT_VULKAN_STAGING") == nullptr;
    read_limits(basic);
    read_features();
    find_matrices();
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
        abilities.has_float64 ? VK_TRUE : VK_FALSE);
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
  int64_t largest_buffer = 0;

 private:
  void require(bool has_it, std::string_view what) {
    if (!has_it) lacks = what;
  }

  void read_limits(const vk::PhysicalDeviceProperties& basic) {
    const auto chain =
        physical.getProperties2<vk::PhysicalDeviceProperties2, vk::PhysicalDeviceVulkan11Properties,
                                vk::PhysicalDeviceVulkan12Properties>();
    const auto& v11 = chain.get<vk::PhysicalDeviceVulkan11Properties>();
    const auto& v12 = chain.get<vk::PhysicalDeviceVulkan12Properties>();
    subgroup_size_ = v11.subgroupSize;
    largest_buffer =
        static_cast<int64_t>(std::min<vk::DeviceSize>(v11.maxMemoryAllocationSize, INT64_MAX));
    require(bool{v11.subgroupSupportedOperations & vk::SubgroupFeatureFlagBits::eArithmetic},
            "subgroup arithmetic");
    require(basic.limits.maxComputeSharedMemorySize >= 32 << 10, "32 KiB of shared memory");
    float_modes = {v12.shaderSignedZeroInfNanPreserveFloat32 != 0,
                   v12.shaderSignedZeroInfNanPreserveFloat64 != 0,
                   v12.shaderDenormPreserveFloat32 != 0 &&
                       v12.denormBehaviorIndependence != vk::ShaderFloatControlsIndependence::eNone,
                   v12.shaderDenormPreserveFloat64 != 0 &&
                       v12.denormBehaviorIndependence == vk::ShaderFloatControlsIndependence::eAll};

    const auto families = physical.getQueueFamilyProperties();
    const auto found = std::ranges::find_if(families, [](const auto& family) {
      return bool{family.queueFlags & vk::QueueFlagBits::eCompute};
    });
    require(found != families.end(), "a compute queue");
    queue_family = static_cast<std::uint32_t>(found - families.begin());
    if (found != families.end() && found->timestampValidBits > 0)
      tick_seconds = basic.limits.timestampPeriod * 1e-9;
  }

  void read_features() {
    const auto chain =
        physical.getFeatures2<vk::PhysicalDeviceFeatures2, vk::PhysicalDeviceVulkan11Features,
                              vk::PhysicalDeviceVulkan12Features>();
    const auto& v10 = chain.get<vk::PhysicalDeviceFeatures2>().features;
    const auto& v12 = chain.get<vk::PhysicalDeviceVulkan12Features>();
    require(v12.bufferDeviceAddress != 0 && v12.scalarBlockLayout != 0, "device addresses");
    require(v12.shaderInt8 != 0 && v10.shaderInt16 != 0 && v10.shaderInt64 != 0,
            "8, 16 and 64-bit integers");
    require(v12.storageBuffer8BitAccess != 0 &&
                chain.get<vk::PhysicalDeviceVulkan11Features>().storageBuffer16BitAccess != 0,
            "8 and 16-bit storage");
    abilities.has_float64 = v10.shaderFloat64 != 0;
    can_hold_matrices_ = v12.shaderFloat16 != 0 && v12.vulkanMemoryModel != 0 &&
                         v12.vulkanMemoryModelDeviceScope != 0 &&
                         // Lavapipe offers them at other subgroup sizes too, and then crashes.
                         (!abilities.is_software || subgroup_size_ == 8);
  }

  void find_matrices() {
#ifdef VK_KHR_cooperative_matrix
    const auto extensions = physical.enumerateDeviceExtensionProperties();
    const auto has = [&](std::string_view wanted) {
      return std::ranges::any_of(
          extensions, [&](const auto& one) { return wanted == one.extensionName.data(); });
    };
    if (!can_hold_matrices_ || !has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME) ||
        !has(VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME) || !has_shader("prefill_matrices")) {
      return;
    }
    using Feature = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR;
    if (physical.getFeatures2<vk::PhysicalDeviceFeatures2, Feature>()
            .get<Feature>()
            .cooperativeMatrix == 0)
      return;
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

  std::uint32_t subgroup_size_ = 0;
  bool can_hold_matrices_ = false;
};

}  // namespace tilewright::vulkan
