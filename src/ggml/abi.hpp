// What the plug-in must know of ggml's binary interface.
//
// Built against a checkout, it takes that from ggml's headers. Otherwise it takes the description
// below, which fits the ggml in llama-cpp-python 0.3.38 and names only the members in use. Either
// way, host.cpp and probe.cpp check the ggml that is really loaded.
#pragma once

#ifdef TW_GGML_HEADERS

#include <ggml-backend-impl.h>
#include <ggml-impl.h>

#else

#include <cstddef>
#include <cstdint>

#define TW_GGML_VERSION "1.0.0"
#define TW_GGML_COMMIT "f5e6915"

// clang-format off
inline constexpr int GGML_BACKEND_API_VERSION = 3, GGML_N_TASKS_MAX = -1, GGML_TENSOR_FLAG_COMPUTE = 16;
enum ggml_status : int { GGML_STATUS_ALLOC_FAILED = -2, GGML_STATUS_FAILED, GGML_STATUS_SUCCESS };
enum ggml_log_level : int { GGML_LOG_LEVEL_INFO = 2, GGML_LOG_LEVEL_WARN, GGML_LOG_LEVEL_ERROR };
enum ggml_backend_dev_type : int { GGML_BACKEND_DEVICE_TYPE_CPU };
enum ggml_type : int {
  GGML_TYPE_F32 = 0, GGML_TYPE_F16 = 1, GGML_TYPE_BF16 = 30, GGML_TYPE_I32 = 26,
  GGML_TYPE_Q8_0 = 8, GGML_TYPE_Q4_0 = 2, GGML_TYPE_Q5_0 = 6, GGML_TYPE_Q4_K = 12,
  GGML_TYPE_Q5_K = 13, GGML_TYPE_Q6_K = 14, GGML_TYPE_IQ4_XS = 23, GGML_TYPE_MXFP4 = 39,
};
enum ggml_op : int {
  GGML_OP_NONE = 0, GGML_OP_RESHAPE = 35, GGML_OP_VIEW, GGML_OP_PERMUTE, GGML_OP_TRANSPOSE,
  GGML_OP_MUL_MAT = 28, GGML_OP_MUL_MAT_ID, GGML_OP_SOFT_MAX = 43, GGML_OP_FLASH_ATTN_EXT = 71,
  GGML_OP_CUSTOM = 93,
};
// clang-format on

// Members that are only ever copied.
template <int Count>
struct UnusedWords {
  void* words[Count];
};

struct ggml_context;
struct ggml_backend_buffer;
struct ggml_backend_device;

struct ggml_tensor {
  ggml_type type;
  ggml_backend_buffer* buffer;
  std::int64_t ne[4];  // Sizes, innermost first.
  std::size_t nb[4];   // Strides in bytes.
  ggml_op op;
  std::int32_t op_params[16];
  std::int32_t flags;
  ggml_tensor* src[10];
  ggml_tensor* view_src;
  UnusedWords<1> after_view;
  void* data;
  char name[64];
  void* extra;
  UnusedWords<1> rest;
};

struct ggml_cgraph {
  int capacity, n_nodes;
  UnusedWords<1> after_counts;
  ggml_tensor** nodes;
  UnusedWords<8> after_nodes;
  std::uint64_t uid;
};

struct ggml_init_params {
  std::size_t mem_size;
  void* mem_buffer;
  bool no_alloc;
};

struct ggml_custom_op_params {
  void (*fun)(ggml_tensor*, int thread, int threads, void*);
  int n_tasks;
  void* userdata;
};

struct ggml_backend_feature {
  const char *name, *value;
};

struct ggml_backend_buffer_type {
  struct {
    const char* (*get_name)(ggml_backend_buffer_type*);
    ggml_backend_buffer* (*alloc_buffer)(ggml_backend_buffer_type*, std::size_t);
    UnusedWords<1> after_alloc;
    std::size_t (*get_alignment)(ggml_backend_buffer_type*);
    UnusedWords<4> rest;
  } iface;
  ggml_backend_device* device;
  UnusedWords<1> rest;
};

struct ggml_backend_buffer {
  struct {
    void (*free_buffer)(ggml_backend_buffer*);
    void* (*get_base)(ggml_backend_buffer*);
    UnusedWords<2> after_base;
    void (*set_tensor)(ggml_backend_buffer*, ggml_tensor*, const void*, std::size_t, std::size_t);
    void (*get_tensor)(ggml_backend_buffer*, const ggml_tensor*, void*, std::size_t, std::size_t);
    UnusedWords<3> after_get;
    void (*clear)(ggml_backend_buffer*, std::uint8_t);
    UnusedWords<4> rest;
  } iface;
  ggml_backend_buffer_type* buft;
  UnusedWords<1> after_type;
  std::size_t size;
  UnusedWords<1> rest;
};

struct ggml_backend {
  UnusedWords<1> identity;
  struct {
    UnusedWords<1> first;
    void (*free)(ggml_backend*);
    UnusedWords<6> after_free;
    void* (*graph_plan_create)(ggml_backend*, const ggml_cgraph*);
    void (*graph_plan_free)(ggml_backend*, void*);
    UnusedWords<1> after_plans;
    ggml_status (*graph_plan_compute)(ggml_backend*, void*);
    ggml_status (*graph_compute)(ggml_backend*, ggml_cgraph*);
    UnusedWords<3> rest;
  } iface;
  ggml_backend_device* device;
  UnusedWords<1> rest;
};

struct ggml_backend_reg {
  int api_version;
  struct {
    const char* (*get_name)(ggml_backend_reg*);
    std::size_t (*get_device_count)(ggml_backend_reg*);
    ggml_backend_device* (*get_device)(ggml_backend_reg*, std::size_t);
    void* (*get_proc_address)(ggml_backend_reg*, const char*);
  } iface;
  UnusedWords<1> rest;
};

struct ggml_backend_device {
  struct {
    const char* (*get_name)(ggml_backend_device*);
    UnusedWords<4> after_name;
    ggml_backend* (*init_backend)(ggml_backend_device*, const char*);
    UnusedWords<3> after_init;
    bool (*supports_op)(ggml_backend_device*, const ggml_tensor*);
    bool (*supports_buft)(ggml_backend_device*, ggml_backend_buffer_type*);
    UnusedWords<4> rest;
  } iface;
  ggml_backend_reg* reg;
  UnusedWords<1> rest;
};

// Only the types of these are used. Their addresses are looked up at run time.
const char* ggml_version();
const char* ggml_commit();
void ggml_log_internal(ggml_log_level, const char*, ...);
const char* ggml_op_name(ggml_op);
const char* ggml_type_name(ggml_type);
std::size_t ggml_type_size(ggml_type);
std::int64_t ggml_blck_size(ggml_type);
ggml_context* ggml_init(ggml_init_params);
void ggml_free(ggml_context*);
ggml_tensor* ggml_new_tensor_2d(ggml_context*, ggml_type, std::int64_t, std::int64_t);
ggml_tensor* ggml_transpose(ggml_context*, ggml_tensor*);
ggml_tensor* ggml_flash_attn_ext(ggml_context*, ggml_tensor*, ggml_tensor*, ggml_tensor*,
                                 ggml_tensor*, float, float, float);
ggml_tensor* ggml_custom_4d(ggml_context*, ggml_type, std::int64_t, std::int64_t, std::int64_t,
                            std::int64_t, ggml_tensor**, int, decltype(ggml_custom_op_params::fun),
                            int, void*);
ggml_cgraph* ggml_new_graph_custom(ggml_context*, std::size_t, bool);
void ggml_build_forward_expand(ggml_cgraph*, ggml_tensor*);
bool ggml_can_fuse_subgraph_ext(const ggml_cgraph*, const int*, int, const ggml_op*, const int*,
                                int);
ggml_backend_device* ggml_backend_dev_by_type(enum ggml_backend_dev_type);
ggml_backend_reg* ggml_backend_dev_backend_reg(ggml_backend_device*);
ggml_backend* ggml_backend_dev_init(ggml_backend_device*, const char*);
void ggml_backend_free(ggml_backend*);
ggml_backend_buffer_type* ggml_backend_cpu_buffer_type();
ggml_backend_buffer* ggml_backend_buft_alloc_buffer(ggml_backend_buffer_type*, std::size_t);
bool ggml_backend_buft_is_host(ggml_backend_buffer_type*);
void ggml_backend_buffer_free(ggml_backend_buffer*);

#endif
