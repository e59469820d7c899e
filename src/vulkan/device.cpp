// The Vulkan objects of one device, and the recording of work.

#include "vulkan/device.hpp"

#include <unistd.h>

#include <cstring>
#include <map>

#include "gpu/queue.hpp"
#include "vulkan/adapter.hpp"
#include "vulkan/memory.hpp"
#include "vulkan/pipelines.hpp"

namespace tilewright::vulkan {
namespace {

// The jobs of one submission, after the fault record.
constexpr int64_t kJobBytes = 1 << 20;
constexpr int64_t kJobAlignment = 256;
constexpr int64_t kStagingBytes = 16 << 20;
constexpr int64_t kMostGroupsInADispatch = 65535;  // All that every device takes.

class VulkanGpu final : public Gpu {
 public:
  explicit VulkanGpu(const Adapter& adapter)
      : adapter_(adapter),
        device_(adapter.open()),
        queue_(device_, adapter.queue_family, 0),
        command_pool_(device_,
                      {vk::CommandPoolCreateFlagBits::eResetCommandBuffer, adapter.queue_family}),
        commands_(std::move(vk::raii::CommandBuffers(
            device_, {*command_pool_, vk::CommandBufferLevel::ePrimary, 1})[0])),
        fence_(device_, vk::FenceCreateInfo{}),
        timestamps_(device_, {{}, vk::QueryType::eTimestamp, 2}),
        pool_(adapter, device_),
        jobs_(adapter, device_, kJobBytes, Place::host),
        pipelines_(adapter, device_) {
    new (jobs_.mapped) gpu::Fault{};
  }

  gpu::Address fault_address() const override { return jobs_.address; }
  void raise_fault() override { gpu::raise_fault(*reinterpret_cast<gpu::Fault*>(jobs_.mapped)); }

  void* allocate(int64_t bytes) override {
    if (pool_.has_too_much_idle()) free_idle_memory();
    try {
      return translating_errors([&] { return pool_.take(bytes); });
    } catch (const std::bad_alloc&) {
      free_idle_memory();
      return translating_errors([&] { return pool_.take(bytes); });
    }
  }

  void release(void* memory) noexcept override { pool_.give_back(memory); }

  void record_write(void* to, const void* data, int64_t bytes) override {
    const auto [buffer, offset] = pool_.locate(to);
    const auto* first = static_cast<const std::byte*>(data);
    record_step([&, target = *buffer.handle, at = offset] {
      commands_.updateBuffer<std::byte>(target, at, {static_cast<std::uint32_t>(bytes), first});
    });
  }

  void record(const Dispatch& dispatch, std::span<const std::byte> job) override {
    if (dispatch.groups > UINT32_MAX)
      fail<NotImplementedError>("vulkan", "the tensor is too large");
    const Pace& pace = adapter_.abilities.pace;
    for (int64_t first = 0; first < dispatch.groups;) {
      const bool is_full = work_ + dispatch.work.of(1, pace) > pace.budget;
      if (is_full || job_bytes_ + std::ssize(job) > kJobBytes) finish();
      const int64_t count =
          std::min(dispatch.groups - first, dispatch.work.groups_within(pace.budget - work_, pace));
      record_groups(dispatch, job, {first, first + count});
      work_ += dispatch.work.of(count, pace);
      first += count;
    }
  }

  void finish() override {
    if (!std::exchange(is_recording_, false)) return;
    job_bytes_ = kJobAlignment;
    work_ = 0;
    ++submissions_;
    translating_errors([&] {
      if (adapter_.tick_seconds > 0)
        commands_.writeTimestamp(vk::PipelineStageFlagBits::eBottomOfPipe, *timestamps_, 1);
      commands_.end();
      device_.resetFences(*fence_);
      queue_.submit(vk::SubmitInfo().setCommandBuffers(*commands_), *fence_);
      static_cast<void>(device_.waitForFences(*fence_, VK_TRUE, UINT64_MAX));
      if (adapter_.tick_seconds == 0) return;
      const auto [status, ticks] = timestamps_.getResults<std::uint64_t>(
          0, 2, 16, 8, vk::QueryResultFlagBits::e64 | vk::QueryResultFlagBits::eWait);
      busy_seconds_ +=
          static_cast<double>((ticks[1] - ticks[0]) & adapter_.tick_mask) * adapter_.tick_seconds;
    });
    pipelines_.save();
  }

  void transfer(void* host, void* memory, int64_t bytes, bool is_upload) override {
    const auto move = [is_upload](void* own, std::byte* mapped, int64_t count) {
      is_upload ? std::memcpy(mapped, own, count) : std::memcpy(own, mapped, count);
    };
    finish();
    const auto [buffer, offset] = pool_.locate(memory);
    if (buffer.mapped != nullptr && (is_upload || buffer.is_cached))
      return static_cast<void>(move(host, buffer.mapped + offset, bytes));
    if (!staging_)
      translating_errors([&] { staging_.emplace(adapter_, device_, kStagingBytes, Place::host); });
    for (int64_t done = 0; done < bytes; done += kStagingBytes) {
      const int64_t count = std::min(kStagingBytes, bytes - done);
      if (is_upload) move(static_cast<std::byte*>(host) + done, staging_->mapped, count);
      record_step([&, own = *buffer.handle, at = offset + done] {
        is_upload ? commands_.copyBuffer(*staging_->handle, own, vk::BufferCopy(0, at, count))
                  : commands_.copyBuffer(own, *staging_->handle, vk::BufferCopy(at, 0, count));
      });
      finish();
      if (!is_upload) move(static_cast<std::byte*>(host) + done, staging_->mapped, count);
    }
  }

  double busy_seconds() override {
    finish();
    return busy_seconds_;
  }

  int64_t submissions() const override { return submissions_; }

 private:
  void record_groups(const Dispatch& dispatch, std::span<const std::byte> job, Range groups) {
    record_step([&] {
      commands_.bindPipeline(vk::PipelineBindPoint::eCompute, pipelines_.get(dispatch));
      for (int64_t first = groups.begin; first < groups.end; first += kMostGroupsInADispatch) {
        const Push push{jobs_.address + job_bytes_, jobs_.address,
                        static_cast<std::uint32_t>(first)};
        commands_.pushConstants<Push>(pipelines_.layout(), vk::ShaderStageFlagBits::eCompute, 0,
                                      push);
        commands_.dispatch(std::min(groups.end - first, kMostGroupsInADispatch), 1, 1);
      }
      std::memcpy(jobs_.mapped + job_bytes_, job.data(), job.size());
      job_bytes_ += round_up(std::ssize(job), kJobAlignment);
    });
  }

  void free_idle_memory() {
    finish();
    pool_.free_idle();
  }

  // Every step may read what the one before wrote, or reuse its memory.
  template <class Step>
  void record_step(Step step) {
    using Stage = vk::PipelineStageFlagBits;
    using Access = vk::AccessFlagBits;
    translating_errors([&] {
      if (!is_recording_) {
        commands_.begin({vk::CommandBufferUsageFlagBits::eOneTimeSubmit});
        is_recording_ = true;
        commands_.resetQueryPool(*timestamps_, 0, 2);
        if (adapter_.tick_seconds > 0) commands_.writeTimestamp(Stage::eTopOfPipe, *timestamps_, 0);
      }
      step();
      const auto writes = Access::eShaderWrite | Access::eTransferWrite;
      const auto stages = Stage::eComputeShader | Stage::eTransfer;
      const vk::MemoryBarrier barrier(writes, writes | Access::eShaderRead | Access::eTransferRead |
                                                  Access::eHostRead | Access::eHostWrite);
      commands_.pipelineBarrier(stages, stages | Stage::eHost, {}, barrier, {}, {});
    });
  }

  const Adapter& adapter_;
  vk::raii::Device device_;
  vk::raii::Queue queue_;
  vk::raii::CommandPool command_pool_;
  vk::raii::CommandBuffer commands_;
  vk::raii::Fence fence_;
  vk::raii::QueryPool timestamps_;
  Pool pool_;
  Buffer jobs_;
  std::optional<Buffer> staging_;
  Pipelines pipelines_;
  bool is_recording_ = false;
  int64_t job_bytes_ = kJobAlignment;
  int64_t work_ = 0;  // Recorded since the last submission.
  int64_t submissions_ = 0;
  double busy_seconds_ = 0;
};

// The loader hides a driver that is built on another API, such as MoltenVK, unless it is asked for.
vk::raii::Instance create_instance(const vk::raii::Context& loader) {
  const vk::ApplicationInfo application("tilewright", 0, nullptr, 0, VK_API_VERSION_1_2);
  vk::InstanceCreateInfo info({}, &application);
  const char* const portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (names(loader.enumerateInstanceExtensionProperties(), portability)) {
    info.setFlags(vk::InstanceCreateFlagBits::eEnumeratePortabilityKHR)
        .setPEnabledExtensionNames(portability);
  }
  return {loader, info};
}

class VulkanRuntime final : public Runtime {
 public:
  VulkanRuntime() {
    try {
      const Settings settings = Settings::read();
      instance_.emplace(create_instance(loader_.emplace()));
      for (vk::raii::PhysicalDevice& physical : vk::raii::PhysicalDevices(*instance_)) {
        Adapter adapter(std::move(physical), settings);
        if (adapter.lacks.empty()) {
          adapters_.push_back(std::move(adapter));
        } else {
          absence_ = concat(adapter.name, " lacks ", adapter.lacks);
        }
      }
    } catch (const ValueError& error) {
      absence_ = error.what();
    } catch (const std::exception& error) {
      absence_ = concat(loader_ ? "no driver could be used: " : "the Vulkan loader is missing: ",
                        error.what());
    }
    std::ranges::stable_sort(adapters_, {}, &Adapter::rank);
    for (const Adapter& adapter : adapters_) models_.push_back(adapter.name);
  }

  const Abilities& abilities(int device) const { return adapters_[device].abilities; }

  Gpu& open(int device) {
    if (is_forked()) {
      fail<Error>("vulkan",
                  "a driver cannot be used after a fork: start processes by 'spawn', or fork "
                  "before any device is listed or used");
    }
    const std::scoped_lock lock(mutex_);
    return translating_errors(
        [&]() -> Gpu& { return gpus_.try_emplace(device, adapters_[device]).first->second; });
  }

  const std::vector<std::string>& models() override { return models_; }
  std::string absence() override { return absence_; }
  Arithmetic arithmetic(int device) override { return abilities(device).arithmetic; }

  void* allocate(int device, int64_t bytes) override {
    return locked(device, [&](Gpu& gpu) { return gpu.allocate(bytes); });
  }

  void release(int device, void* memory) noexcept override {
    if (!is_forked()) locked(device, [&](Gpu& gpu) { gpu.release(memory); });
  }

  void upload(int device, const void* host, void* to, int64_t bytes,
              Context& /*context*/) override {
    locked(device, [&](Gpu& gpu) { gpu.transfer(const_cast<void*>(host), to, bytes, true); });
  }

  void download(int device, const void* from, void* host, int64_t bytes,
                Context& /*context*/) override {
    locked(device, [&](Gpu& gpu) { gpu.transfer(host, const_cast<void*>(from), bytes, false); });
  }

  void synchronize(int device, Context& /*context*/) override {
    locked(device, [](Gpu& gpu) {
      gpu.finish();
      gpu.raise_fault();
    });
  }

  double busy_seconds(int device) override {
    return locked(device, [](Gpu& gpu) { return gpu.busy_seconds(); });
  }

 private:
  // The driver's threads stay with the parent, and a wait for them would never end.
  bool is_forked() const { return getpid() != process_; }

  template <class Call>
  std::invoke_result_t<Call, Gpu&> locked(int device, Call call) {
    Gpu& gpu = open(device);
    const std::scoped_lock lock(gpu.mutex);
    return call(gpu);
  }

  pid_t process_ = getpid();
  std::optional<vk::raii::Context> loader_;
  std::optional<vk::raii::Instance> instance_;
  std::vector<Adapter> adapters_;
  std::vector<std::string> models_;
  std::string absence_ = "the loader found no device";
  std::mutex mutex_;
  std::map<int, VulkanGpu> gpus_;
};

VulkanRuntime& instance() {
  static auto& only = *new VulkanRuntime;  // Never freed: the driver may be gone by then.
  return only;
}

}  // namespace

const Abilities& abilities_of(int device) { return instance().abilities(device); }

Gpu& gpu_at(int device) { return instance().open(device); }

Runtime& runtime() { return instance(); }

}  // namespace tilewright::vulkan
