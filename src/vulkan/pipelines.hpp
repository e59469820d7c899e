// Compiles shaders on first use. Only device.cpp includes this.
#pragma once

#include <map>

#include "vulkan/adapter.hpp"
#include "vulkan/cache_file.hpp"

namespace tilewright::vulkan {

class Pipelines {
 public:
  Pipelines(const Adapter& adapter, const vk::raii::Device& device)
      : adapter_(adapter),
        device_(device),
        file_(adapter.physical.getProperties().pipelineCacheUUID) {
    const vk::PushConstantRange range(vk::ShaderStageFlagBits::eCompute, 0, sizeof(Push));
    layout_ = {device, vk::PipelineLayoutCreateInfo().setPushConstantRanges(range)};
    const std::string saved = file_.read();
    cache_ = {device, vk::PipelineCacheCreateInfo({}, saved.size(), saved.data())};
  }

  vk::PipelineLayout layout() const { return *layout_; }

  vk::Pipeline get(const Dispatch& dispatch) {
    const Key key{dispatch.shader, dispatch.constants};
    auto found = pipelines_.find(key);
    if (found == pipelines_.end()) found = pipelines_.emplace(key, compile(dispatch)).first;
    return *found->second;
  }

  void save() {
    if (std::exchange(saved_count_, pipelines_.size()) == pipelines_.size()) return;
    const auto data = translating_errors([&] { return cache_.getData(); });
    file_.write({reinterpret_cast<const char*>(data.data()), data.size()});
  }

 private:
  using Key = std::pair<std::string_view, std::vector<std::uint32_t>>;

  vk::raii::Pipeline compile(const Dispatch& dispatch) const {
    const std::vector<std::uint32_t> code = spirv_of(dispatch.shader, adapter_.float_modes);
    const vk::raii::ShaderModule module(device_, vk::ShaderModuleCreateInfo().setCode(code));
    std::vector<vk::SpecializationMapEntry> entries(dispatch.constants.size());
    for (std::uint32_t id = 0; id < entries.size(); ++id)
      entries[id] = vk::SpecializationMapEntry(id, 4 * id, 4);
    const auto constants =
        vk::SpecializationInfo().setMapEntries(entries).setData<std::uint32_t>(dispatch.constants);
    vk::PipelineShaderStageCreateInfo stage({}, vk::ShaderStageFlagBits::eCompute, *module, "main",
                                            &constants);
    if (dispatch.shader == "prefill_matrices")
      stage.flags = vk::PipelineShaderStageCreateFlagBits::eRequireFullSubgroups;
    return {device_, cache_, vk::ComputePipelineCreateInfo({}, stage, *layout_)};
  }

  const Adapter& adapter_;
  const vk::raii::Device& device_;
  CacheFile file_;
  vk::raii::PipelineLayout layout_ = nullptr;
  vk::raii::PipelineCache cache_ = nullptr;
  std::map<Key, vk::raii::Pipeline> pipelines_;
  std::size_t saved_count_ = 0;
};

}  // namespace tilewright::vulkan
