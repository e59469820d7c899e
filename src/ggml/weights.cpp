#include "ggml/weights.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <string_view>
#include <vector>

#include "core/view.hpp"
#include "ggml/host.hpp"
#include "ggml/team.hpp"
#include "ggml/tensors.hpp"
#include "ops/matmul/plans.hpp"

namespace tilewright::ggml {
namespace {

ggml_backend_buffer_type packed_type;
ggml_backend_buffer_type** stock_types;
ggml_backend_buffer_type** all_types;

// No kernel here uses these units, and ggml does for the weights that it repacks.
bool ggml_has_a_faster_unit() {
  constexpr std::array<std::string_view, 4> kUnits{"AMX_INT8", "MATMUL_INT8", "SME", "KLEIDIAI"};
  const auto features =
      host.stock_function<ggml_backend_feature*(ggml_backend_reg*)>("ggml_backend_get_features");
  if (features == nullptr) return false;
  for (const auto* feature = features(host.cpu->reg); feature->name != nullptr; ++feature) {
    if (std::ranges::count(kUnits, feature->name) > 0) return true;
  }
  return false;
}

// A tensor's `extra` holds the width of its panels. Null is plain rows, and the tensor's own
// address marks a write that failed.
int panel_columns_of(const ggml_tensor& tensor) {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(tensor.extra));
}

std::size_t bytes_of(const ggml_tensor& tensor) { return tensor.ne[3] * tensor.nb[3]; }

// Where the bytes of a tensor, or of a view, start within its owner.
std::size_t start_of(const ggml_tensor& tensor) {
  return static_cast<std::byte*>(tensor.data) - static_cast<std::byte*>(owner_of(tensor).data);
}

// A view of other memory that is laid out like a tensor.
TensorView laid_out_like(const ggml_tensor& tensor, const void* data) {
  TensorView view = *view_of(tensor, 3);
  view.storage = const_cast<void*>(data);
  return view;
}

// The bytes as the file had them.
std::vector<std::byte> plain_bytes_of(const ggml_tensor& tensor) {
  std::vector<std::byte> rows(bytes_of(tensor));
  Team alone;
  Context context(alone);
  unpack({*view_of(tensor, 3), panel_columns_of(tensor)}, laid_out_like(tensor, rows.data()),
         context);
  return rows;
}

void pack_from(const void* rows, ggml_tensor& tensor) {
  Team alone;
  Context context(alone);
  const TensorView source = laid_out_like(tensor, rows);
  int panel_columns = 0;
  plan_pack(source, source.dtype, view_of(tensor, 3), panel_columns, context).run(context);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  tensor.extra = reinterpret_cast<void*>(std::intptr_t{panel_columns});
}

void read_tensor(ggml_backend_buffer*, const ggml_tensor* part, void* data, std::size_t offset,
                 std::size_t size) noexcept {
  try {
    std::memcpy(data, plain_bytes_of(owner_of(*part)).data() + start_of(*part) + offset, size);
  } catch (const std::exception& error) {
    std::memset(data, 0xff, size);  // ggml has no way to hear of it, so the values become NaN.
    host.log(GGML_LOG_LEVEL_ERROR, error.what());
  }
}

void write_tensor(ggml_backend_buffer*, ggml_tensor* part, const void* data, std::size_t offset,
                  std::size_t size) noexcept {
  ggml_tensor& tensor = part->view_src != nullptr ? *part->view_src : *part;
  try {
    if (size == bytes_of(tensor)) return pack_from(data, tensor);
    std::vector<std::byte> rows = plain_bytes_of(tensor);
    std::memcpy(rows.data() + start_of(*part) + offset, data, size);
    pack_from(rows.data(), tensor);
  } catch (const std::exception& error) {
    // ggml has no way to hear of it now, so a graph that reads the weights will fail.
    tensor.extra = &tensor;
    host.log(GGML_LOG_LEVEL_ERROR, error.what());
  }
}

ggml_backend_buffer* allocate_packed(ggml_backend_buffer_type*, std::size_t size) noexcept {
  ggml_backend_buffer* buffer =
      host.backend_buft_alloc_buffer(host.backend_cpu_buffer_type(), size);
  if (buffer == nullptr) return nullptr;
  const auto plain = std::exchange(buffer->iface, {});
  buffer->iface.free_buffer = plain.free_buffer;
  buffer->iface.get_base = plain.get_base;
  buffer->iface.clear = plain.clear;
  buffer->iface.set_tensor = write_tensor;
  buffer->iface.get_tensor = read_tensor;
  buffer->buft = &packed_type;

  // A token reads every weight once, so with small pages it misses the TLB every 4 KiB.
  constexpr std::size_t kHugePage = 2 << 20;
  void* first = plain.get_base(buffer);
  if (std::align(kHugePage, kHugePage, first, size)) {
    madvise(first, size / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return buffer;
}

}  // namespace

void set_up_weight_buffers() {
  packed_type.iface.get_name = [](ggml_backend_buffer_type*) { return "CPU_TILEWRIGHT"; };
  packed_type.iface.alloc_buffer = allocate_packed;
  packed_type.iface.get_alignment = [](ggml_backend_buffer_type*) { return std::size_t{64}; };
  packed_type.device = host.cpu;

  const auto list = host.stock_function<ggml_backend_buffer_type**(ggml_backend_device*)>(
      "ggml_backend_dev_get_extra_bufts");
  static std::vector<ggml_backend_buffer_type*> types;
  if (!ggml_has_a_faster_unit()) types.push_back(&packed_type);
  const std::size_t own = types.size();
  for (auto* type = list ? list(host.cpu) : nullptr; type && *type; ++type) types.push_back(*type);
  types.push_back(nullptr);
  all_types = types.data();
  stock_types = all_types + own;
}

ggml_backend_buffer_type* packed_buffer_type() { return &packed_type; }

ggml_backend_buffer_type** weight_buffer_types(ggml_backend_device*) noexcept { return all_types; }

bool is_worth_packing(const ggml_tensor& product) {
  if (product.src[0]->data != nullptr) return true;  // That was settled when they were loaded.
  ggml_backend_buffer buffer{};
  ggml_tensor weights = *product.src[0];
  ggml_tensor question = product;
  weights.buffer = &buffer;
  question.src[0] = &weights;
  for (auto* type = stock_types; *type != nullptr; ++type) {
    buffer.buft = *type;
    if (host.stock_cpu.iface.supports_op(host.cpu, &question)) return true;
  }
  return false;
}

bool is_packed(const ggml_tensor& tensor) {
  const ggml_backend_buffer* buffer = owner_of(tensor).buffer;
  return buffer != nullptr && buffer->buft == &packed_type;
}

bool reads_packed(const ggml_tensor& node) {
  return std::ranges::any_of(node.src, [](auto* source) { return source && is_packed(*source); });
}

std::optional<Weights> weights_of(const ggml_tensor& tensor, int rank) {
  if (!is_packed(tensor)) return Weights{*view_of(tensor, rank)};
  const ggml_tensor& owner = owner_of(tensor);
  const bool is_whole = tensor.ne[0] == owner.ne[0] && tensor.ne[1] == owner.ne[1] &&
                        tensor.nb[1] == owner.nb[1] && tensor.nb[2] % owner.nb[2] == 0 &&
                        tensor.nb[3] % owner.nb[2] == 0 && start_of(tensor) % owner.nb[2] == 0;
  if (!is_whole || owner.extra == &owner) return {};
  return Weights{*view_of(tensor, rank), panel_columns_of(owner)};
}

}  // namespace tilewright::ggml
